/* SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0 */
/*
 * Leaves out /sys/kernel/slab and the built-in entries of /sys/module, which have
 * no options of their own. In slub.c and params.c, making those thousands of files
 * is all that the late initcall does.
 */
#include <linux/init.h>

#undef late_initcall
#define late_initcall(function) static initcall_t unused_##function __used __initdata = function
