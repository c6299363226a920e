/* Workers connect on any network on which their daemons do. An argument names another daemon in the
 * build, whose workers have the wheel's UCX. */
#include "tests/support/cluster.h"
#include "tests/support/process.h"
#include "tests/support/unit.h"
#include "tests/support/workload.h"

#include <sched.h>

enum { NODES = 3, ROUTER = NODES };

struct network {
    const char *name;
    const char *address;  /* of node n, which counts from 1, with # for n */
    const char *script;   /* for each node */
    const char *device;   /* a kind of link that the kernel may lack */
    const char *listen;   /* if it is not the address */
    const char *variable; /* for the daemons */
    const char *sysfs;    /* a script that changes what the daemons see in /sys */
};

/* Node n has subnet n of each kind to itself. The router is at .253 and .254 in each. */
static const char router[] =
    "echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv6/conf/all/forwarding; "
    "for conf in all eth0; do echo 0 >/proc/sys/net/ipv4/conf/$conf/send_redirects; done; "
    "for i in 1 2 3; do for last in 253 254; do "
    "ip address add 10.1.$i.$last/24 dev eth0; ip address add 10.2.$i.$last/24 dev eth0; "
    "ip address add fd01:$i::$last/64 dev eth0 nodad; done; "
    "ip route add 10.9.$i.0/24 via 10.1.$i.1; ip route add fd09:$i::/64 via fd01:$i::1; done";

static const char bare_host[] =
    "for conf in all default eth0; do echo 0 >/proc/sys/net/ipv4/conf/$conf/rp_filter; done; "
    "ip link delete extra || true; ip rule flush; ip rule add priority 32766 table main; "
    "ip route flush table 100 || true; ip route flush table local root 10.9.0.0/16; "
    "ip address flush dev lo scope global; ip address flush dev eth0 scope global; "
    "ip -4 address flush dev eth0; ip -6 route flush proto boot";

#define LINK "ip address add 10.1.$n.1/24 dev eth0; "
#define ROUTED LINK "ip route add default via 10.1.$n.254; "
#define TWO_HOPS LINK "ip route add default nexthop via 10.1.$n.253 nexthop via 10.1.$n.254"
#define LINK_6 "ip address add fd01:$n::1/64 dev eth0 nodad; "
#define ON(device) "ip address add 10.9.$n.1/32 dev " device "; "
#define EXTRA(kind) "ip link add extra " kind "; ip link set extra up; "
#define BRIDGE EXTRA("type bridge")
#define MACVLAN EXTRA("link eth0 type macvlan")
#define VXLAN EXTRA("type vxlan id 1 dstport 4789 dev eth0")
/* As after `nsenter --net`. */
#define ONLY_LO                                                                                    \
    "mount -t tmpfs none /sys/class/net; ln -s ../../devices/virtual/net/lo /sys/class/net"

static const struct network networks[] = {
    {"a_router_between_subnets", "10.1.#.1", .script = ROUTED},
    {"two_next_hops", "10.1.#.1", .script = TWO_HOPS},
    {"two_next_hops_and_a_wildcard", "10.1.#.1", .script = TWO_HOPS, .listen = "0.0.0.0"},
    {"an_address_on_lo", "10.9.#.1", .script = ON("lo") ROUTED},
    {"an_address_on_lo_and_a_wildcard", "10.9.#.1",
     .script = ON("lo") LINK "ip route add default via 10.1.$n.254 src 10.9.$n.1",
     .listen = "0.0.0.0"},
    {"an_address_on_lo_and_tcp_alone", "10.9.#.1", .script = ON("lo") TWO_HOPS,
     .variable = "NCCL_IB_DISABLE=1"},
    {"a_table_for_the_source_address", "10.1.#.1",
     .script = LINK BRIDGE "ip route add 10.1.0.0/16 dev extra; "
                           "ip route add default via 10.1.$n.254 table 100; "
                           "ip rule add from 10.1.$n.1 table 100"},
    {"a_better_route_in_an_unused_table", "10.1.#.1",
     .script = ROUTED BRIDGE "ip route add 10.1.0.0/16 dev extra table 100"},
    {"a_route_through_another_adapter", "10.2.#.1",
     .script = ROUTED MACVLAN "ip address add 10.2.$n.1/24 dev extra", .device = "macvlan"},
    {"one_address_on_several_interfaces", "10.77.0.#",
     .script = "ip address add 10.77.0.$n/32 dev lo; ip address add 10.77.0.$n/24 dev eth0"},
    {"one_address_on_several_interfaces_and_a_choice", "10.77.0.#",
     .script = "ip address add 10.77.0.$n/32 dev lo; ip address add 10.77.0.$n/24 dev eth0",
     .variable = "UCX_NET_DEVICES=eth0"},
    {"a_different_arrangement_on_each_node", "10.9.#.1",
     .script = TWO_HOPS "; [ $n = 1 ] || " ON("eth0") "[ $n = 2 ] || " ON("lo")},
    {"strict_reverse_path_filtering", "10.9.#.1",
     .script = ON("lo") ROUTED "echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter"},
    {"ipv4_and_a_wildcard_of_ipv6", "10.1.#.1", .script = TWO_HOPS, .listen = "[::]"},
    {"a_secondary_address", "10.1.#.2", .script = ROUTED "ip address add 10.1.$n.2/24 dev eth0"},
    {"an_alias", "10.1.#.2", .script = ROUTED "ip address add 10.1.$n.2/24 dev eth0 label eth0:1"},
    {"a_label_of_any_name", "10.1.#.2",
     .script = ROUTED "ip address add 10.1.$n.2/24 dev eth0 label eth0b"},
    {"an_address_that_only_a_local_route_gives", "10.9.#.1",
     .script = ROUTED "ip route add local 10.9.$n.0/24 dev lo"},
    {"link_local_addresses", "169.254.7.#",
     .script = "ip address add 169.254.7.$n/16 dev eth0 scope link"},
    {"a_point_to_point_address", "10.1.#.1",
     .script = "ip address add 10.1.$n.1 peer 10.1.$n.254 dev eth0; "
               "ip route add default via 10.1.$n.254"},
    {"an_interface_that_carries_nothing", "10.9.#.1",
     .script = ROUTED EXTRA("type ifb") ON("extra"), .device = "ifb"},
    {"an_interface_without_a_carrier", "10.9.#.1", .script = ROUTED EXTRA("type veth") ON("extra")},
    {"an_interface_that_is_down", "10.9.#.1",
     .script = ROUTED "ip link add extra type bridge; " ON("extra")},
    {"a_bridge", "10.77.0.#",
     .script = BRIDGE "ip link set eth0 master extra; ip address add 10.77.0.$n/24 dev extra"},
    {"a_macvlan", "10.77.0.#", .script = MACVLAN "ip address add 10.77.0.$n/24 dev extra",
     .device = "macvlan"},
    {"an_overlay", "10.8.0.#",
     .script = ROUTED VXLAN
     "ip address add 10.8.0.$n/24 dev extra; for i in 1 2 3; do "
     "[ $i = $n ] || bridge fdb append 00:00:00:00:00:00 dev extra dst 10.1.$i.1; done",
     .device = "vxlan id 1"},
    {"the_sysfs_of_another_network", "10.1.#.1", .script = ROUTED, .sysfs = ONLY_LO},
    {"the_wheel_needs_no_interface_in_sysfs", "10.1.#.1", .script = ROUTED,
     .sysfs = "mount -t tmpfs none /sys/class/net"},
    {"the_wheel_needs_no_sysfs", "10.1.#.1", .script = ROUTED, .sysfs = "mount -t tmpfs none /sys"},
    {"ipv6_with_two_next_hops", "[fd01:#::1]",
     .script = LINK_6 "ip -6 route add default nexthop via fd01:$n::253 nexthop via fd01:$n::254"},
    {"ipv6_on_lo", "[fd09:#::1]",
     .script =
         LINK_6 "ip address add fd09:$n::1/128 dev lo; ip -6 route add default via fd01:$n::254"},
    {"ipv4_through_an_ipv6_next_hop", "10.9.#.1",
     .script = ON("lo") "ip address add fd77::$n/64 dev eth0 nodad; for i in 1 2 3; do "
                        "[ $i = $n ] || ip route replace 10.9.$i.1 via inet6 fd77::$i; done"},
};

static void (*enter_host)(const struct test_daemon *);
static const char *sysfs_script;

static void enter_with_other_sysfs(const struct test_daemon *daemon)
{
    struct node *node = &nodes[(const struct node *)daemon - nodes];
    switch_enter((int)(node - nodes));
    EXPECT(unshare(CLONE_NEWNS) == 0 && RUN("sh", "-ec", sysfs_script)->status == 0);
    node->on_bridge = true; /* so that it keeps these mounts */
    enter_host(daemon);
}

static void configure(int node, const struct network *network)
{
    char *address = TEXT("%s", network->address);
    *strchr(address, '#') = (char)('1' + node);
    node_configure(node, network->listen ? network->listen : address, cluster_key_file(), "");
    format_text(nodes[node].address, sizeof nodes[node].address, "%s:%d", address, CLUSTER_PORT);
    nodes[node].environment[0] = network->variable;
    enter_host = nodes[node].daemon.prepare;
    sysfs_script = network->sysfs;
    if (sysfs_script)
        nodes[node].daemon.prepare = enter_with_other_sysfs;
}

static bool kernel_has(const char *device)
{
    const char *script = "PATH=$PATH:/usr/sbin:/sbin; "
                         "ip link add probe link bridge0 type $0 && ip link delete probe";
    return RUN("sh", "-c", script, device)->status == 0;
}

static void workers_connect(void **state)
{
    static const struct workload workload = {.steps = 8};
    const struct network *network = *state;
    BEGIN_CLUSTER(NODES, "");
    if (network->device && !kernel_has(network->device))
        SKIP("the kernel lacks this kind of link");
    for (int node = 0; node < NODES; node++) {
        switch_run(node, bare_host);
        switch_run(node, network->script);
        configure(node, network);
    }
    switch_run(ROUTER, "ip neighbour flush all");
    cluster_start();
    struct job *job = cluster_job(0, "012", &workload);
    job->timeout = 25;
    job_start(job, workload_run);
    workload_finish(job);
    for (int node = 0; node < NODES; node++) {
        assert_null(strstr(node_log(node), "UCX "));
        assert_null(strstr(node_log(node), "goes on from"));
    }
}

static int set_up_router(void **state)
{
    if (cluster_begin(1, ""))
        switch_run(ROUTER, router);
    return cluster_finish(state);
}

int main(int argc, char **argv)
{
    if (argc == 1)
        cmocka_set_skip_filter("the_wheel_*");
    cluster_choose_daemon(argv[1]);
    cluster_prepare(NODES + 1);
    struct CMUnitTest tests[COUNT_OF(networks)];
    for (int i = 0; i < COUNT_OF(networks); i++)
        tests[i] = (struct CMUnitTest){networks[i].name, workers_connect, NULL, cluster_finish,
                                       (void *)&networks[i]};
    return cmocka_run_group_tests(tests, set_up_router, NULL);
}
