// With "tree DIR", prints a line for each file under DIR. Otherwise prints how it was started.
#define _GNU_SOURCE
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

static dev_t root;

static int describe(const char *path, const struct stat *file, int kind, struct FTW *place) {
    (void)kind, (void)place;
    if (file->st_dev != root) return 0;
    char target[4096] = "", names[4096], value[4096];
    unsigned sum = 0;
    FILE *stream = S_ISREG(file->st_mode) ? fopen(path, "r") : NULL;
    for (int byte; stream && (byte = getc(stream)) != EOF;) sum = sum * 31 + (unsigned)byte;
    if (stream) fclose(stream);
    if (readlink(path, target, sizeof target - 1) < 0) target[0] = 0;
    int is_dir = S_ISDIR(file->st_mode);
    printf("%s\t%lu\t%o %u:%u links=%lu size=%ld time=%ld device=%lx sum=%x ->%s", path, file->st_ino, file->st_mode,
           file->st_uid, file->st_gid, is_dir ? 0 : file->st_nlink, is_dir ? 0 : file->st_size,
           is_dir ? 0 : file->st_mtime, file->st_rdev, sum, target);
    ssize_t length = llistxattr(path, names, sizeof names);
    for (char *name = names; name < names + length; name += strlen(name) + 1) {
        printf("\t%s=", name);
        ssize_t size = lgetxattr(path, name, value, sizeof value);
        for (ssize_t at = 0; at < size; at++) printf("%02hhx", value[at]);
    }
    return putchar('\n') == EOF;
}

int main(int count, char **words) {
    struct stat top;
    if (count == 3 && !strcmp(words[1], "tree")) {
        if (chdir(words[2]) || stat(".", &top)) return 1;
        root = top.st_dev;
        return nftw(".", describe, 64, FTW_PHYS | FTW_MOUNT);
    }
    printf("%d:%d %s %s", getuid(), getgid(), getcwd(NULL, 0), getenv("GREETING"));
    for (int index = 1; index < count; index++) printf(" %s", words[index]);
    return putchar('\n') == EOF;
}
