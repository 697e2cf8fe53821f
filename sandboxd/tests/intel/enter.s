/*
 * QEMU cannot start a vmlinux that has no PVH entry. It can start this Multiboot image, which enters the kernel in
 * long mode as our VMM does. The test defines ENTRY and ZERO_PAGE.
 */
        .set BASE, 0x100000
        .set MAGIC, 0x1badb002
        .set HAS_ADDRESSES, 0x10000

        .text
        .code32
header:
        .long MAGIC, HAS_ADDRESSES, -(MAGIC + HAS_ADDRESSES)
        /* Where the header and the image lie, the ends of the data and the BSS, and the entry. */
        .long BASE, BASE, 0, 0, BASE + (start - header)
start:
        cli
        lgdt BASE + (gdt_pointer - header)
        mov $0x20, %eax                 /* PAE */
        mov %eax, %cr4
        mov $BASE + (top - header), %eax
        mov %eax, %cr3
        mov $0xc0000080, %ecx           /* EFER */
        mov $0x100, %eax                /* LME */
        xor %edx, %edx
        wrmsr
        mov $0x80000031, %eax           /* PG, NE, ET and PE */
        mov %eax, %cr0
        ljmp $0x10, $BASE + (long_mode - header)

        .code64
long_mode:
        mov $0x18, %eax
        mov %eax, %ds
        mov %eax, %es
        mov %eax, %ss
        mov $ZERO_PAGE, %esi
        mov %esi, %esp
        mov $ENTRY, %eax
        jmp *%rax

        .balign 8, 0
gdt:
        .quad 0, 0, 0x00af9b000000ffff, 0x00cf93000000ffff
gdt_pointer:
        .word 31
        .long BASE + (gdt - header)

/* Page tables that map the first GiB to itself. */
        .balign 4096, 0
top:
        .quad BASE + (middle - header) + 3
        .balign 4096, 0
middle:
        .quad BASE + (directory - header) + 3
        .balign 4096, 0
directory:
        .set page, 0
        .rept 512
        .quad page + 0x83
        .set page, page + 0x200000
        .endr
