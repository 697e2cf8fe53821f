/* SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0 */
/*
 * Two additions to page_reporting.c:
 *
 * - A write to /proc/sys/vm/report_free_pages makes the reports that are due,
 *   without their delay, and returns when the host has had them.
 * - The OOM killer waits for the free pages that a report holds.
 */
#include <linux/gfp.h>
#include <linux/init.h>
#include <linux/oom.h>
#include <linux/page_reporting.h>
#include <linux/sched.h>
#include <linux/sysctl.h>
#include <linux/workqueue.h>

#include "mm/internal.h"

/* A pass reports at least a sixteenth of each free list. */
#define MAX_REPORTING_PASSES 32

static struct page_reporting_dev_info __rcu *pr_dev_info __read_mostly;

/* The blocks that are off the free lists for a report. */
static atomic_t blocks_held;
/* Whether a block has come back since the OOM killer last asked. */
static atomic_t block_returned;

static int hold_block(struct page *page, unsigned int order)
{
	int pages = __isolate_free_page(page, order);

	if (pages)
		atomic_inc(&blocks_held);
	return pages;
}

static void return_block(struct page *page, unsigned int order, int type)
{
	__putback_isolated_page(page, order, type);
	atomic_set(&block_returned, 1);
	atomic_dec_return(&blocks_held);
}

#define __isolate_free_page hold_block
#define __putback_isolated_page return_block

/* If this adds to `freed`, the allocation is tried again and nothing is killed. */
static int wait_for_report(struct notifier_block *self, unsigned long unused, void *freed)
{
	if (atomic_read(&blocks_held)) {
		schedule_timeout_killable(1);
		*(unsigned long *)freed += 1;
	} else {
		*(unsigned long *)freed += atomic_xchg(&block_returned, 0);
	}
	return NOTIFY_OK;
}

static struct notifier_block before_oom_kill = { .notifier_call = wait_for_report };

static int report_now(const struct ctl_table *table, int write, void *buffer, size_t *length, loff_t *position)
{
	/* The balloon is built in and cannot be unplugged, so its memory stays. */
	struct page_reporting_dev_info *device = rcu_access_pointer(pr_dev_info);

	if (!write || !device)
		return -EINVAL;
	/* Each CPU keeps freed pages to itself, and those are not reported. */
	drain_all_pages(NULL);
	for (int pass = 0; pass < MAX_REPORTING_PASSES; pass++) {
		if (!flush_delayed_work(&device->work))
			break;
	}
	return 0;
}

static struct ctl_table reporting_sysctls[] = {
	{ .procname = "report_free_pages", .mode = 0200, .proc_handler = report_now },
};

static int __init extend_page_reporting(void)
{
	register_sysctl_init("vm", reporting_sysctls);
	return register_oom_notifier(&before_oom_kill);
}
late_initcall(extend_page_reporting);
