/* SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0 */
/*
 * For the emulated host. After QEMU has injected an interrupt into a guest, it
 * delivers that again if its CPU loop is cut short before the guest's next exit,
 * even with interrupts off. A guest then waits for a lock that it holds itself.
 * One PAUSE makes QEMU forget the interrupt, and costs real CPUs some nanoseconds.
 */
#include <linux/entry-common.h>

#define irqentry_enter(regs) (cpu_relax(), irqentry_enter(regs))
