/* The configuration file and the key file, through the programs. */
#include "tests/support/expect.h"
#include "tests/support/process.h"
#include "tests/support/unit.h"

#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#define CLUSTER "[cluster]\nlisten = 127.0.0.1:7461\nkey_file = key\n"

static char directory[32], file[64], key[64];

static int make_directory(void **state)
{
    EXPECT(mkdtemp(format_text(directory, sizeof directory, "/tmp/syncbn-test-XXXXXX")));
    format_text(file, sizeof file, "%s/my.conf", directory);
    format_text(key, sizeof key, "%s/key", directory);
    return SYNCBNCTL("keygen", key)->status;
}

static int remove_directory(void **state)
{
    return RUN("rm", "-r", directory)->status;
}

static const struct outcome *check(const char *text)
{
    write_file(file, text, 0644);
    return RUN(built("bin/syncbnd"), "--check-config", file);
}

static void a_file_as_people_save_it_gives_the_same_settings(void **state)
{
    static const char *const forms[] = {
        CLUSTER "transport = nccl\n[limits]\nmemory_per_user = 2G\n",
        "\xef\xbb\xbf[cluster]\r\nlisten=127.0.0.1:7461\r\nkey_file=./key\r\ntransport=nccl\r\n\r\n"
        "[limits]\r\nmemory_per_user=2048M",
        "# old\r[cluster]\rlisten=127.0.0.1:7461\rkey_file=key\rtransport=nccl\r[limits]\r"
        "memory_per_user=2g\r",
        "[LIMITS]\nMemory_Per_User = 2 GiB\n[Cluster]\nLISTEN = 127.0.0.1:7461\nKey_File = key\n"
        "Transport = NCCL\n",
        "  [ cluster ]  # ours\n\tlisten\t=\t127.0.0.1:7461 \n    key_file = \"key\" ; made once\n"
        "  ; a note\n  transport: 'nccl'  # for now\n\n[limits]\n  memory_per_user = "
        "2gb\n[limits]\n",
    };
    const char *expected = TEXT("[cluster]\nlisten = 127.0.0.1:7461\nadvertise = 127.0.0.1:7461\n"
                                "key_file = %s\ntransport = nccl\nnccl_library = libnccl.so.2\n\n"
                                "[limits]\nconnections_per_user = 4096\ngroups_per_user = 256\n"
                                "memory_per_user = 2048M\n",
                                key);
    for (int i = 0; i < COUNT_OF(forms); i++)
        assert_string_equal(check(forms[i])->output, expected);
    assert_string_equal(check(expected)->output, expected);
    assert_string_equal(check(TEXT("# %0300d\n%s", 0, forms[0]))->output, expected);
    assert_string_equal(RUN(built("bin/syncbnd"), "--config", file, "--check-config")->output,
                        expected);
    assert_null(strstr(check("")->output, "[cluster]"));
}

static void expect_refusal(const char *text, int line, const char *cause)
{
    const struct outcome *outcome = check(text);
    EXPECT_TEXT(outcome->output, TEXT("%s:%d: ", file, line), cause);
    EXPECT(outcome->status == 1);
}

static void a_mistake_is_named_with_its_line_and_what_is_allowed(void **state)
{
    expect_refusal(CLUSTER "\n# note\ntransprot = ucx\n", 6,
                   "no key \"transprot\"; its keys are listen, advertise, key_file, transport");
    expect_refusal(CLUSTER "transport = mpi\n", 4, "\"mpi\"; it must be ucx or nccl");
    expect_refusal(CLUSTER "transport =\n", 4, "\"\"; it must be ucx or nccl");
    expect_refusal(CLUSTER "Listen = 127.0.0.1:1\n", 4, "already set in line 2");
    expect_refusal(CLUSTER "[clutser]\n", 4,
                   "the sections are [cluster], [http], [worker] and [limits]");
    expect_refusal("listen = a:1\n", 1, "outside a section");
    expect_refusal(CLUSTER "transport ucx\nbad = too\n", 4, "\"key = value\"");
    expect_refusal("\n[cluster\n", 2, "\"[section]\"");
    expect_refusal("[limits] groups_per_user = 1\n", 1, "\"[section]\"");
    expect_refusal("\n[cluster]\n", 2, "needs listen");
    expect_refusal("[cluster]\nlisten = 127.0.0.1:7461\n", 1, "needs key_file");
    expect_refusal(TEXT("[cluster]\nadvertise = %0400d:1\n", 0), 2, "...\"; it must be");
    expect_refusal(TEXT("[limits]\ngroups_per_user = %0400d\nmemory_per_user = 1\n", 7), 3,
                   "with its unit");
    static const char *const addresses[] = {"7461",   "a",       "a:0",   "a:65536", "a:+1",
                                            "::1:80", "[x]:100", ":7461", "a b:1",   "a:1x"};
    for (int i = 0; i < COUNT_OF(addresses); i++)
        expect_refusal(TEXT("[cluster]\nlisten = %s\n", addresses[i]), 2, "must be HOST:PORT");
    expect_refusal("[limits]\ngroups_per_user = -1\n", 2, "whole number from 1");
    expect_refusal("[limits]\nconnections_per_user = 1,000\n", 2, "whole number from 1");
    expect_refusal("[limits]\nmemory_per_user = 16\n", 2, "with its unit");
    expect_refusal("[limits]\nmemory_per_user = 1.5G\n", 2, "with its unit");

    RUN("sh", "-c", TEXT("printf '[limits]' | iconv -t UTF-16 > %s", file));
    assert_contains(RUN(built("bin/syncbnd"), "--config", file)->output, ":1: this is not UTF-8");
    assert_contains(RUN(built("bin/syncbnd"), "--config", "/no/file")->output,
                    "cannot open /no/file");
    assert_contains(RUN(built("bin/syncbnd"), "--config", directory)->output, "Is a directory");
}

static void a_key_must_be_private_and_whole(void **state)
{
    struct stat info;
    const char *first = TEXT("%s", RUN("cat", key)->output);
    assert_true(stat(key, &info) == 0 && (info.st_mode & 0777) == 0600 && info.st_size == 65);
    assert_contains(SYNCBNCTL("keygen", key)->output, "File exists");
    assert_string_equal(RUN("cat", key)->output, first);

    static const mode_t open_modes[] = {0640, 0604, 0620, 0602};
    for (int i = 0; i < COUNT_OF(open_modes); i++) {
        chmod(key, open_modes[i]);
        expect_refusal(CLUSTER, 3, "chmod 600");
    }
    chmod(key, 0600);
    write_file(key, TEXT("%.64s\r\n", first), 0);
    assert_int_equal(check(CLUSTER)->status, 0);
    write_file(key, TEXT("%.62s\n", first), 0);
    expect_refusal(CLUSTER, 3, "64 hexadecimal digits");
    write_file(key, TEXT("%.64s00\n", first), 0);
    expect_refusal(CLUSTER, 3, "64 hexadecimal digits");
    unlink(key);
    expect_refusal(CLUSTER, 3, "syncbnctl keygen");
    assert_int_equal(SYNCBNCTL("keygen", key)->status, 0);
    assert_string_not_equal(RUN("cat", key)->output, first);
}

static int check_in_group(gid_t group)
{
    write_file(file, CLUSTER, 0644);
    return RUN("setpriv", TEXT("--groups=%u", group), built("bin/syncbnd"), "--check-config", file)
        ->status;
}

static void a_group_may_read_a_key_only_as_a_kubernetes_secret(void **state)
{
    enum { DAEMON_GROUP = 1, UNKNOWN_GROUP = 60131 };
    if (geteuid() != 0 || unshare(CLONE_NEWNS) != 0)
        SKIP("it needs root");
    assert_true(chmod(key, 0440) == 0 && chown(key, 0, UNKNOWN_GROUP) == 0);
    assert_int_equal(check_in_group(UNKNOWN_GROUP), 0);
    assert_int_equal(check_in_group(UNKNOWN_GROUP + 1), 1);
    static const mode_t open_modes[] = {0444, 0460};
    for (int i = 0; i < COUNT_OF(open_modes); i++) {
        chmod(key, open_modes[i]);
        assert_int_equal(check_in_group(UNKNOWN_GROUP), 1);
    }

    /* The pod's image may have a name for its group. */
    const char *volume = TEXT("%s/secret", directory), *secret = TEXT("%s/key", volume);
    assert_true(mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL) == 0 &&
                mkdir(volume, 0755) == 0 && mount("tmpfs", volume, "tmpfs", 0, NULL) == 0);
    assert_int_equal(SYNCBNCTL("keygen", secret)->status, 0);
    assert_true(unlink(key) == 0 && symlink(secret, key) == 0);
    assert_true(chmod(key, 0440) == 0 && chown(key, 0, DAEMON_GROUP) == 0);
    assert_int_equal(check_in_group(DAEMON_GROUP), 1);
    assert_int_equal(mount("none", volume, "none", MS_REMOUNT | MS_BIND | MS_RDONLY, NULL), 0);
    assert_int_equal(check_in_group(DAEMON_GROUP), 0);
    assert_int_equal(umount(volume), 0);
}

static const struct outcome *check_with_reader(uid_t reader)
{
    const struct {
        uint32_t version;
        struct posix_acl_xattr_entry entries[5];
    } list = {POSIX_ACL_XATTR_VERSION,
              {{ACL_USER_OBJ, ACL_READ, 0},
               {ACL_USER, ACL_READ, reader},
               {ACL_GROUP_OBJ, 0, 0},
               {ACL_MASK, ACL_READ, 0},
               {ACL_OTHER, 0, 0}}};
    if (setxattr(key, "system.posix_acl_access", &list, sizeof list, 0) != 0)
        SKIP("the file system has no access control lists");
    return check(CLUSTER);
}

static void an_access_list_may_admit_this_user_alone(void **state)
{
    assert_int_equal(check_with_reader(geteuid())->status, 0);
    assert_contains(check_with_reader(geteuid() + 1)->output, "others can read");
}

static void http_needs_an_address(void **state)
{
    assert_contains(check("[HTTP]\nlisten = [::]:9461\n")->output, "[http]\nlisten = [::]:9461\n");
    expect_refusal("\n[http]\n", 2, "[http] needs listen");
    expect_refusal("[http]\nlisten = 9461\n", 2, "HOST:PORT");
}

static void workers_cpus_are_a_list_as_taskset_takes_it(void **state)
{
    static const char *const same[] = {"0-1022", "0,1-7,8 - 1022", "\"5-1022, 0-5\" ; all"};
    static const char *const bad[] = {"",   "a",   "1-",   "-1",  "3-1",
                                      "0,", "0 1", "1024", "0x3", "0-3:2"};
    for (int i = 0; i < COUNT_OF(same); i++)
        assert_contains(check(TEXT("[Worker]\r\nCPUs = %s\r\n", same[i]))->output,
                        "[worker]\ncpus = 0-1022\n");
    assert_contains(check("[worker]\ncpus = 1023,0-1020,1022\n")->output,
                    "cpus = 0-1020,1022-1023\n");
    for (int i = 0; i < COUNT_OF(bad); i++)
        expect_refusal(TEXT("[worker]\ncpus = %s\n", bad[i]), 2, "such as 0-3,8");
    expect_refusal("[worker]\ncpus = 1023\n", 2, "names no CPU that this process may use");
    assert_contains(
        RUN("env", "SYNCBN_WORKER_CPUS=all", built("bin/syncbnd"), "--check-config", "/dev/null")
            ->output,
        "SYNCBN_WORKER_CPUS is \"all\"; it must be a list");
}

int main(void)
{
#define FILE_TEST(test) cmocka_unit_test_setup_teardown(test, make_directory, remove_directory)
    const struct CMUnitTest tests[] = {
        FILE_TEST(a_file_as_people_save_it_gives_the_same_settings),
        FILE_TEST(a_mistake_is_named_with_its_line_and_what_is_allowed),
        FILE_TEST(a_key_must_be_private_and_whole),
        FILE_TEST(a_group_may_read_a_key_only_as_a_kubernetes_secret),
        FILE_TEST(an_access_list_may_admit_this_user_alone),
        FILE_TEST(http_needs_an_address),
        FILE_TEST(workers_cpus_are_a_list_as_taskset_takes_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
