/* SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0 */
/*
 * At boot Linux rewrites some 30,000 returns, calls and no-ops for the CPU's
 * mitigations, and decoding them one by one takes a quarter of the boot. Nearly
 * all are one of five opcodes whose decoding differs only in a displacement, so
 * each is decoded once. What gets written is unchanged.
 */
#include <linux/kernel.h>
#include <linux/unaligned.h>
#include <asm/insn.h>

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
/* The file that follows sets its own. */
#undef pr_fmt
