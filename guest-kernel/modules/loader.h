/* SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0 */
/*
 * Loads the modules that vmlinux carries, where the kernel would run modprobe. So they need no file and no program
 * in the guest, and a snapshot always holds the modules of its own kernel.
 *
 * kernel/module/main.c includes this at its end.
 */
#include <linux/completion.h>
#include <linux/parser.h>
#include <linux/slab.h>
#include <linux/string.h>
#include <linux/umh.h>
#include <linux/workqueue.h>

struct carried_module {
	const char *name;
	/* Both lists end with NULL. An alias may have wildcards. */
	const char *const *aliases;
	const char *const *dependencies;
	const u8 *gzipped;
	const u8 *gzipped_end;
	bool is_loaded;
};

/* pack.sh writes this file, which defines carried_modules. */
#include "carried-modules.h"

#define for_each_carried(module) for (struct carried_module *module = carried_modules; module->name; module++)

int answer_module_request(struct subprocess_info *request, int wait);

#undef strndup_user
char *strndup_user(const char __user *string, long limit);

/* load_module() calls this in place of strndup_user(). A carried module has no parameters. */
char *copy_module_parameters(const char __user *parameters, long limit)
{
	return parameters ? strndup_user(parameters, limit) : kstrdup("", GFP_KERNEL);
}

static bool answers_to(const struct carried_module *module, const char *name)
{
	for (const char *const *alias = module->aliases; *alias; alias++) {
		if (match_wildcard(*alias, name))
			return true;
	}
	/* In a module's name, `-` and `_` are the same. */
	return parameq(module->name, name);
}

static int load_by_name(const char *name);

static int load_carried(struct carried_module *module)
{
	struct load_info info = {};
	int error;

	if (READ_ONCE(module->is_loaded))
		return 0;
	for (const char *const *dependency = module->dependencies; *dependency; dependency++) {
		error = load_by_name(*dependency);
		if (error)
			return error;
	}
	error = module_decompress(&info, module->gzipped, module->gzipped_end - module->gzipped);
	if (error)
		return error;
	/* If another task is loading the module, this waits for that task and gives EEXIST. */
	error = load_module(&info, NULL, MODULE_INIT_COMPRESSED_FILE);
	if (error && error != -EEXIST)
		return error;
	WRITE_ONCE(module->is_loaded, true);
	return 0;
}

static int load_by_name(const char *name)
{
	int error = -ENOENT;

	for_each_carried(module) {
		if (answers_to(module, name))
			error = load_carried(module);
	}
	return error;
}

/* The request is for `modprobe -q -- NAME`. */
static const char *requested_name(const struct subprocess_info *request)
{
	return request->argv[3];
}

static void free_module_request(struct subprocess_info *request)
{
	request->cleanup(request);
	kfree(request);
}

/* This runs on a worker, so that no module is loaded with the asker's namespaces, cgroup or signals. */
static void serve_module_request(struct work_struct *work)
{
	struct subprocess_info *request = container_of(work, struct subprocess_info, work);

	request->retval = load_by_name(requested_name(request));
	if (request->complete)
		complete(request->complete);
	else
		free_module_request(request);
}

/* kmod.c calls this in place of call_usermodehelper_exec(). */
int answer_module_request(struct subprocess_info *request, int wait)
{
	DECLARE_COMPLETION_ONSTACK(done);
	bool waits = wait & UMH_WAIT_PROC;
	int error;

	request->complete = waits ? &done : NULL;
	INIT_WORK(&request->work, serve_module_request);
	queue_work(system_unbound_wq, &request->work);
	if (!waits)
		return 0;
	wait_for_completion(&done);
	error = request->retval;
	free_module_request(request);
	return error;
}
