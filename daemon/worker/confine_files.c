#include "daemon/worker/confine_files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <libgen.h>
#include <link.h>
#include <linux/capability.h>
#include <linux/landlock.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define READ (LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_READ_DIR)
#define USE (READ | LANDLOCK_ACCESS_FS_WRITE_FILE)
#define ALL_OF_FIRST_ABI ((LANDLOCK_ACCESS_FS_MAKE_SYM << 1) - 1)

struct rules {
    int set;
    const char *key_file;
};

static void add_rule(const struct rules *rules, const char *path, uint64_t access)
{
    struct landlock_path_beneath_attr rule = {access, open(path, O_PATH | O_NOFOLLOW | O_CLOEXEC)};
    struct stat file;
    if (rule.parent_fd < 0)
        return;
    if (fstat(rule.parent_fd, &file) == 0 && !S_ISDIR(file.st_mode))
        rule.allowed_access &= LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_WRITE_FILE;
    syscall(SYS_landlock_add_rule, rules->set, LANDLOCK_RULE_PATH_BENEATH, &rule, 0);
    close(rule.parent_fd);
}

/* Landlock can only allow. So in a folder that leads to the key, it is given each other entry.
 * NOLINTNEXTLINE(misc-no-recursion): it follows the key's path */
static void allow_resolved(const struct rules *rules, const char *path, uint64_t access)
{
    size_t length = strcmp(path, "/") == 0 ? 0 : strlen(path);
    const char *rest = rules->key_file + length;
    if (!*rules->key_file || strncmp(rules->key_file, path, length) != 0 ||
        (*rest && *rest != '/')) {
        add_rule(rules, path, access);
        return;
    }
    DIR *folder = *rest ? opendir(path) : NULL;
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        char child[PATH_MAX];
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0 &&
            snprintf(child, sizeof child, "%.*s/%s", (int)length, path, entry->d_name) <
                (int)sizeof child)
            allow_resolved(rules, child, access);
    }
    if (folder)
        closedir(folder);
}

static void allow(const struct rules *rules, const char *path, uint64_t access)
{
    char resolved[PATH_MAX];
    if (realpath(path, resolved))
        allow_resolved(rules, resolved, access);
}

static void allow_matches(const struct rules *rules, const char *pattern, uint64_t access)
{
    glob_t matches;
    if (glob(pattern, GLOB_BRACE | GLOB_NOSORT, NULL, &matches) != 0)
        return;
    for (size_t i = 0; i < matches.gl_pathc; i++)
        allow(rules, matches.gl_pathv[i], access);
    globfree(&matches);
}

static void allow_folder_of(const struct rules *rules, const char *file)
{
    char copy[PATH_MAX];
    if (file[0] == '/' && realpath(file, copy))
        allow(rules, dirname(copy), READ);
}

/* A library's modules lie beside it. */
static int allow_beside_library(struct dl_phdr_info *library, size_t size, void *rules)
{
    allow_folder_of(rules, library->dlpi_name);
    return 0;
}

static void allow_search_path(const struct rules *rules)
{
    const char *variable = getenv("LD_LIBRARY_PATH");
    char *copy = strdup(variable ? variable : ""), *rest = copy;
    for (const char *folder; (folder = strsep(&rest, ":"));)
        if (folder[0] == '/')
            allow(rules, folder, READ);
    free(copy);
}

static void allow_for_transports(struct rules *rules, const struct assignment *assignment)
{
    allow_matches(rules, "{,/usr,/usr/local}/lib{,64}", READ);
    allow_matches(rules, "/{proc,sys,opt/{amazon,hpcx,mellanox,nvidia},usr/local/{cuda*,nvidia}}",
                  READ);
    allow_matches(rules, "/etc/{ld.so.cache,libibverbs.d,libnl*,ucx,nccl.conf,localtime}", READ);
    allow_matches(rules, "/dev/{null,urandom,infiniband,cxi*}", USE);
    dl_iterate_phdr(allow_beside_library, rules);
    allow_search_path(rules);
    if (assignment->transport == TRANSPORT_NCCL) {
        allow_folder_of(rules, assignment->nccl_library);
        allow_matches(rules, "/dev/{nvidia*,gdrdrv,dxg}", USE);
        /* The driver names its threads there, and will not start if it cannot. */
        allow_matches(rules, "/proc/self/task", USE);
        /* NCCL makes its proxy thread's queue there, whatever its settings. */
        allow_matches(rules, "/dev/shm",
                      USE | LANDLOCK_ACCESS_FS_MAKE_REG | LANDLOCK_ACCESS_FS_REMOVE_FILE);
    }
}

/* RDMA pins memory. */
static int drop_capabilities(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct held[2], kept[2] = {{0}};
    if (syscall(SYS_capget, &header, held) != 0)
        return -1;
    kept[0].permitted = kept[0].effective = held[0].effective & CAP_TO_MASK(CAP_IPC_LOCK);
    return (int)syscall(SYS_capset, &header, kept);
}

sbn_status confine_files(const struct assignment *assignment, bool *enforced,
                         struct sbn_error *error)
{
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 || drop_capabilities() != 0)
        return sbn_fail(error, SBN_ERR_SYSTEM, "the worker cannot give up its privileges: %m");
    *enforced = syscall(SYS_landlock_create_ruleset, NULL, 0, LANDLOCK_CREATE_RULESET_VERSION) > 0;
    /* The only other way to keep the key from it is to let it open nothing once it has connected.
     */
    if (!*enforced && assignment->nodes > 1 && assignment->transport == TRANSPORT_NCCL)
        return sbn_fail(error, SBN_ERR_SYSTEM,
                        "NCCL opens files for as long as it runs, and this kernel has no Landlock "
                        "to keep the cluster key from it; use transport = ucx, or Linux 5.13 or "
                        "later with Landlock enabled");
    if (!*enforced)
        return SBN_OK;

    struct landlock_ruleset_attr handled = {.handled_access_fs = ALL_OF_FIRST_ABI};
    struct rules rules = {(int)syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0),
                          assignment->key_file};
    if (rules.set >= 0 && assignment->nodes > 1)
        allow_for_transports(&rules, assignment);
    if (rules.set < 0 || syscall(SYS_landlock_restrict_self, rules.set, 0) != 0)
        return sbn_fail(error, SBN_ERR_SYSTEM, "the worker cannot confine itself: %m");
    close(rules.set);
    return SBN_OK;
}
