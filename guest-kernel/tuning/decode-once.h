/* SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0 */
/*
 * At boot Linux rewrites some 30,000 returns, calls and no-ops for the CPU's
 * mitigations, and decoding them one by one takes a quarter of the boot. Nearly
 * all are one of five opcodes whose decoding differs only in a displacement, so
 * each is decoded once. What gets written is unchanged.
 */
#include <linux/kernel.h>
#include <linux/unaligned.h>
#include <asm/alternative.h>
#include <asm/insn.h>
#include <asm/nospec-branch.h>
#include <asm/static_call.h>
#include <asm/sync_core.h>
#include <asm/text-patching.h>

static int decode_remembering(struct insn *insn, const void *code)
{
	static struct insn remembered[5];
	struct insn *same;

	switch (*(const u8 *)code) {
	case 0xe9: same = &remembered[0]; break; /* jmp rel32 */
	case 0xe8: same = &remembered[1]; break; /* call rel32 */
	case 0x90: same = &remembered[2]; break; /* nop */
	case 0xc3: same = &remembered[3]; break; /* ret */
	case 0xcc: same = &remembered[4]; break; /* int3 */
	default: return insn_decode_kernel(insn, code);
	}
	/* Only the early boot has a single thread. */
	if (system_state != SYSTEM_BOOTING || (!same->length && insn_decode_kernel(same, code)))
		return insn_decode_kernel(insn, code);

	*insn = *same;
	insn->kaddr = code;
	insn->end_kaddr = insn->kaddr + MAX_INSN_SIZE;
	insn->next_byte = insn->kaddr + insn->length;
	if (insn->immediate.nbytes)
		insn->immediate.value = get_unaligned((const s32 *)(insn->kaddr + 1));
	return 0;
}

#undef insn_decode_kernel
#define insn_decode_kernel decode_remembering

static int patch_return(void *addr, struct insn *insn, u8 *bytes);

/*
 * The returns are most of the work. This does for each ordinary one what apply_returns() does, by the kernel's own
 * patch_return(), but serialises the CPU once for all of them. Any other site goes to apply_returns().
 */
static void __init apply_returns_together(s32 *start, s32 *end)
{
	struct insn jump = { .length = JMP32_INSN_SIZE };
	unsigned long flags;

	/* With no site, it does only what comes before its loop. */
	apply_returns(start, start);
	for (s32 *site = start; site < end; site++) {
		u8 *code = (u8 *)site + *site;
		void *target = code + JMP32_INSN_SIZE + get_unaligned((s32 *)(code + 1));
		u8 bytes[16];

		if (*code != JMP32_INSN_OPCODE || target != &__x86_return_thunk) {
			apply_returns(site, site + 1);
		} else if (!__static_call_fixup(code, *code, target) && patch_return(code, &jump, bytes) == jump.length) {
			/* Nothing may run a return that is half written, not even memcpy() its own. */
			local_irq_save(flags);
			put_unaligned(get_unaligned((u32 *)bytes), (u32 *)code);
			code[4] = bytes[4];
			local_irq_restore(flags);
		}
	}
	sync_core();
}

/* The file that follows both defines apply_returns() and calls it. Its first token tells which. */
#define apply_returns(start, end) apply_returns_##start, end)
#define apply_returns_s32 (apply_returns)(s32
#define apply_returns___return_sites apply_returns_together(__return_sites

/* The file that follows sets its own. */
#undef pr_fmt
