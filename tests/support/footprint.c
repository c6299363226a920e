#include "tests/support/footprint.h"

#include "tests/support/expect.h"
#include "tests/support/process.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SLACK_KIBIBYTES = 512 };

static int count_descriptors(pid_t pid)
{
    DIR *folder = opendir(TEXT("/proc/%d/fd", pid));
    if (!folder)
        return -1;
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

struct footprint footprint_of(pid_t pid)
{
    return (struct footprint){proc_number(pid, "status", "RssAnon:"),
                              proc_number(pid, "status", "VmSize:"), count_descriptors(pid)};
}

void expect_no_growth(pid_t pid, struct footprint earlier)
{
    EVENTUALLY(count_descriptors(pid) <= earlier.descriptors);
#ifndef __SANITIZE_ADDRESS__
    struct footprint now = footprint_of(pid);
    printf("# pid %d: %ld KiB of its own, after %ld\n", pid, now.own_kibibytes,
           earlier.own_kibibytes);
    EXPECT(now.own_kibibytes <= earlier.own_kibibytes + SLACK_KIBIBYTES);
    /* A thread's arena is reserved at 64 MiB, and kept. Segments that leaked would soon pass that.
     */
    EXPECT(now.mapped_kibibytes <= earlier.mapped_kibibytes + 200 * 1024L);
#endif
}

int find_children(pid_t parent, pid_t *children, int most)
{
    DIR *folder = opendir("/proc");
    int count = 0;
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        const char *after_name = pid > 0 ? strrchr(read_proc(pid, "stat"), ')') : NULL;
        if (!after_name || strtol(after_name + strlen(") S "), NULL, 10) != parent)
            continue;
        if (count < most)
            children[count] = pid;
        count++;
    }
    if (folder)
        closedir(folder);
    return count;
}
