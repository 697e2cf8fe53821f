#!/bin/sh
# Compresses the modules of the kernel's tree in the current folder, and lists them in carried-modules.h for loader.h.
# Before the modules are built, the list is empty.
set -eu

# Prints the values of one field of the module's information, each as a C string with a comma after it.
field() {
    tr '\0' '\n' <modinfo | sed -n "s/^$1=//p" | tr , '\n' | sed -n 's/..*/"&",/p' | tr -d '\n'
}

touch modules.order
: >carried-modules.h
: >entries
number=0
while read -r object; do
    module=${object%.o}.ko
    number=$((number + 1))
    start=carried_$number
    end=carried_${number}_end
    objcopy --strip-unneeded "$module" stripped
    gzip --best --no-name <stripped >"$module.gz"
    objcopy --output-target=binary --only-section=.modinfo "$module" modinfo
    cat >>carried-modules.h <<END
asm(".pushsection .rodata; $start: .incbin \"$module.gz\"; $end: .popsection");
extern const u8 ${start}[], ${end}[];
END
    echo "{ $(field name) LIST($(field alias)), LIST($(field depends)), $start, $end }," >>entries
done <modules.order

cat >>carried-modules.h <<END
#define LIST(...) (const char *const[]){ __VA_ARGS__ NULL }
static struct carried_module carried_modules[] = { $(cat entries) {} };
#undef LIST
END
