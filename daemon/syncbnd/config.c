#include "daemon/syncbnd/config.h"

#include "daemon/syncbnd/ini_file.h"

#include <ctype.h>
#include <libgen.h>

#define MEBIBYTE (UINT64_C(1) << 20)
#define SECTIONS(conjunction) "[cluster], [http], [worker] " conjunction " [limits]"

enum key {
    LISTEN,
    ADVERTISE,
    KEY_FILE,
    TRANSPORT,
    NCCL_LIBRARY,
    HTTP_LISTEN,
    WORKER_CPUS,
    SANDBOX,
    CONNECTIONS,
    GROUPS,
    MEMORY,
    KEY_COUNT,
};

static const struct {
    const char *section, *name, *allowed;
    const char *variable; /* that counts where the file is silent, as for a private daemon */
} keys[KEY_COUNT] = {
    [LISTEN] = {"cluster", "listen", .allowed = SBN_ADDRESS_FORMS},
    [ADVERTISE] = {"cluster", "advertise", SBN_ADDRESS_FORMS, "SYNCBN_CLUSTER_ADVERTISE"},
    [KEY_FILE] = {"cluster", "key_file", .allowed = "a file's path"},
    [TRANSPORT] = {"cluster", "transport", .allowed = "ucx or nccl"},
    [NCCL_LIBRARY] = {"cluster", "nccl_library", .allowed = "the path or name of libnccl.so.2"},
    [HTTP_LISTEN] = {"http", "listen", .allowed = SBN_ADDRESS_FORMS},
    [WORKER_CPUS] = {"worker", "cpus", CPU_LIST_FORM, "SYNCBN_WORKER_CPUS"},
    [SANDBOX] = {"worker", "sandbox", "on, log or off", "SYNCBN_WORKER_SANDBOX"},
    [CONNECTIONS] = {"limits", "connections_per_user",
                     .allowed = "a whole number from 1 to 1000000000"},
    [GROUPS] = {"limits", "groups_per_user", .allowed = "a whole number from 1 to 1000000000"},
    [MEMORY] = {"limits", "memory_per_user",
                .allowed = "a size with its unit, such as 512M or 16G"},
};

/* So that an error still has room for what is allowed. */
enum { MOST_QUOTED = 256 };

struct loading {
    struct config *config;
    const char *path;
    int lines[KEY_COUNT], section_lines[KEY_COUNT]; /* of each key, and of its section */
    struct sbn_host_port listen, http;
};

static bool parse_count(const char *value, uint64_t *count, const char **rest)
{
    char *end;
    *count = strtoull(value, &end, 10);
    *rest = end + strspn(end, " \t");
    return isdigit((unsigned char)value[0]) && *count >= 1 && *count <= 1000000000;
}

static bool parse_size(const char *value, uint64_t *bytes)
{
    const char *unit;
    if (!parse_count(value, bytes, &unit))
        return false;
    int letter = toupper((unsigned char)unit[0]);
    *bytes *= letter == 'G' ? 1024 * MEBIBYTE : MEBIBYTE;
    return (letter == 'M' || letter == 'G') &&
           (!unit[1] || strcasecmp(unit + 1, "B") == 0 || strcasecmp(unit + 1, "iB") == 0);
}

static bool copy_whole(char *place, size_t size, const char *value)
{
    return *value && (size_t)snprintf(place, size, "%s", value) < size;
}

/* A relative path starts at the file that holds it. */
static bool parse_path(const struct loading *loading, const char *value, char path[PATH_MAX])
{
    char own[PATH_MAX] = "";
    if (value[0] != '/' && !realpath(loading->path, own))
        return false;
    return *value && snprintf(path, PATH_MAX, "%s%s%s", *own ? dirname(own) : "", *own ? "/" : "",
                              value) < PATH_MAX;
}

static bool parse_value(struct loading *loading, enum key key, const char *value)
{
    struct config *config = loading->config;
    const char *rest = "";
    switch (key) {
    case LISTEN:
        return sbn_address_parse(value, &loading->listen);
    case ADVERTISE:
        return copy_whole(config->cluster.advertised, sizeof config->cluster.advertised, value) &&
               sbn_address_parse(value, &(struct sbn_host_port){0});
    case KEY_FILE:
        return parse_path(loading, value, config->worker.key_file);
    case TRANSPORT:
        config->cluster.transport = FIND_NAME(transport_names, value);
        return (int)config->cluster.transport >= 0;
    case NCCL_LIBRARY:
        return strchr(value, '/') ? parse_path(loading, value, config->worker.nccl_library)
                                  : copy_whole(config->worker.nccl_library,
                                               sizeof config->worker.nccl_library, value);
    case HTTP_LISTEN:
        return sbn_address_parse(value, &loading->http);
    case WORKER_CPUS:
        return cpu_list_parse(value, &config->worker.cpus);
    case SANDBOX:
        config->worker.sandbox = FIND_NAME(sandbox_names, value);
        return (int)config->worker.sandbox >= 0;
    case CONNECTIONS:
        return parse_count(value, &config->limits.connections, &rest) && !*rest;
    case GROUPS:
        return parse_count(value, &config->limits.groups, &rest) && !*rest;
    default:
        return parse_size(value, &config->limits.memory);
    }
}

static sbn_status set_value(struct loading *loading, enum key key, const char *name,
                            const char *value, struct sbn_error *error)
{
    if (parse_value(loading, key, value))
        return SBN_OK;
    return sbn_fail(error, SBN_ERR_ARGUMENT, "%s is \"%.*s%s\"; it must be %s", name, MOST_QUOTED,
                    value, strlen(value) > MOST_QUOTED ? "..." : "", keys[key].allowed);
}

static sbn_status take_entry(void *context, const struct ini_entry *entry, struct sbn_error *error)
{
    struct loading *loading = context;
    struct sbn_error known = {0};
    for (enum key key = 0; key < KEY_COUNT; key++) {
        if (strcasecmp(entry->section, keys[key].section) != 0)
            continue;
        sbn_error_append(&known, "%s%s", *known.text ? ", " : "", keys[key].name);
        if (!loading->section_lines[key])
            loading->section_lines[key] = entry->line;
        if (strcasecmp(entry->key, keys[key].name) != 0)
            continue;
        if (loading->lines[key])
            return sbn_fail(error, SBN_ERR_ARGUMENT, "%s is already set in line %d", keys[key].name,
                            loading->lines[key]);
        loading->lines[key] = entry->line;
        return set_value(loading, key, keys[key].name, entry->value, error);
    }
    if (entry->opens_section)
        return *known.text ? SBN_OK
                           : sbn_fail(error, SBN_ERR_ARGUMENT,
                                      "there is no section [%s]; the sections are " SECTIONS("and"),
                                      entry->section);
    if (!*entry->section)
        return sbn_fail(error, SBN_ERR_ARGUMENT,
                        "\"%s\" is outside a section; put " SECTIONS("or") " above it", entry->key);
    return sbn_fail(error, SBN_ERR_ARGUMENT, "[%s] has no key \"%s\"; its keys are %s",
                    entry->section, entry->key, known.text);
}

static sbn_status look_up(const struct sbn_host_port *listen, struct address *found,
                          struct sbn_error *error)
{
    struct addrinfo *answers;
    int result =
        getaddrinfo(listen->host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &answers);
    if (result != 0)
        return sbn_fail(error, SBN_ERR_ARGUMENT, "cannot look up %s (%s)", listen->host,
                        address_lookup_failure(result));
    /* A node's own name often stands for loopback as well. */
    *found = address_from_socket(answers->ai_addr);
    for (const struct addrinfo *answer = answers; answer && address_is_loopback(found);
         answer = answer->ai_next) {
        struct address address = address_from_socket(answer->ai_addr);
        *found = address_is_loopback(&address) ? *found : address;
    }
    freeaddrinfo(answers);
    found->port = listen->port;
    return SBN_OK;
}

/* What tells this node from another with the same address, and outlasts a reboot. An address from
 * the file may have been copied with it, and a host name with the system's image. */
static uint32_t find_origin(const struct cluster *cluster, bool is_configured)
{
    char mark[HOST_NAME_SIZE] = "";
    uv_interface_address_t *interfaces = NULL;
    int count = 0;
    if (is_configured)
        gethostname(mark, sizeof mark - 1);
    else if (address_is_wildcard(&cluster->listen) || address_is_loopback(&cluster->listen))
        uv_interface_addresses(&interfaces, &count);
    for (int i = 0; i < count && !*mark; i++) {
        struct address address = address_from_socket((struct sockaddr *)&interfaces[i].address);
        if (!interfaces[i].is_internal)
            address_text(&address, mark);
    }
    uv_free_interface_addresses(interfaces, count);
    return *mark ? hash_text(mark, strlen(mark)) : 0;
}

static sbn_status resolve_listen(const struct sbn_host_port *listen, struct cluster *cluster,
                                 struct sbn_error *error)
{
    if (look_up(listen, &cluster->listen, error))
        return error->status;
    cluster->origin = find_origin(cluster, *cluster->advertised);
    if (*cluster->advertised)
        return SBN_OK;
    char host[HOST_NAME_SIZE] = "";
    gethostname(host, sizeof host - 1);
    if (address_is_wildcard(&cluster->listen))
        snprintf(cluster->advertised, sizeof cluster->advertised, "%s:%u", host, listen->port);
    else
        address_text(&cluster->listen, cluster->advertised);
    if (!sbn_address_parse(cluster->advertised, &(struct sbn_host_port){0}))
        return sbn_fail(error, SBN_ERR_ARGUMENT,
                        "other nodes cannot dial the host name \"%s\"; set advertise", host);
    return SBN_OK;
}

/* The service cannot read the key beside its configuration, which is root's. systemd hands it a
 * copy, or an empty line if there is none. */
static sbn_status use_credential(char key_file[PATH_MAX], struct sbn_error *error)
{
    const char *folder = getenv("CONFIGURATION_DIRECTORY"),
               *copies = getenv("CREDENTIALS_DIRECTORY");
    char loaded[PATH_MAX], copy[PATH_MAX];
    if (!folder || !copies)
        return SBN_OK;
    snprintf(loaded, sizeof loaded, "%s/cluster.key", folder);
    snprintf(copy, sizeof copy, "%s/cluster.key", copies);
    struct stat file;
    if (strcmp(key_file, loaded) != 0 || stat(copy, &file) != 0 || file.st_size <= 1)
        return SBN_OK;
    /* The copy is private, whatever the original is. */
    if (stat(loaded, &file) == 0 && key_file_check_privacy(loaded, &file, error))
        return error->status;
    memcpy(key_file, copy, sizeof copy);
    return SBN_OK;
}

static sbn_status complete_http(const struct loading *loading, struct sbn_error *error)
{
    if (!loading->lines[HTTP_LISTEN]) {
        sbn_error_set(error, SBN_ERR_ARGUMENT, "[http] needs listen = " SBN_ADDRESS_FORMS);
        return ini_file_blame(loading->path, loading->section_lines[HTTP_LISTEN], error);
    }
    if (look_up(&loading->http, &loading->config->http, error))
        return ini_file_blame(loading->path, loading->lines[HTTP_LISTEN], error);
    return SBN_OK;
}

static sbn_status complete_cluster(const struct loading *loading, struct sbn_error *error)
{
    struct config *config = loading->config;
    if (!loading->lines[LISTEN] || !loading->lines[KEY_FILE]) {
        sbn_error_set(error, SBN_ERR_ARGUMENT, "[cluster] needs %s",
                      loading->lines[LISTEN] ? "key_file = FILE; make one with `syncbnctl keygen`"
                                             : "listen = " SBN_ADDRESS_FORMS);
        return ini_file_blame(loading->path, loading->section_lines[LISTEN], error);
    }
    if (resolve_listen(&loading->listen, &config->cluster, error))
        return ini_file_blame(loading->path, loading->lines[LISTEN], error);
    if (use_credential(config->worker.key_file, error) ||
        key_file_read(config->worker.key_file, config->cluster.key, error))
        return ini_file_blame(loading->path, loading->lines[KEY_FILE], error);
    char resolved[PATH_MAX];
    if (realpath(config->worker.key_file, resolved))
        memcpy(config->worker.key_file, resolved, strlen(resolved) + 1);
    config->worker.transport = config->cluster.transport;
    config->worker.ip = config->cluster.listen;
    config->clustered = true;
    return SBN_OK;
}

/* Only the kernel knows which CPUs this control group has. */
static bool has_any_of(const cpu_set_t *cpus)
{
    cpu_set_t own;
    return sched_getaffinity(0, sizeof own, &own) != 0 ||
           (sched_setaffinity(0, sizeof *cpus, cpus) == 0 &&
            sched_setaffinity(0, sizeof own, &own) == 0);
}

static sbn_status complete_worker(struct loading *loading, struct sbn_error *error)
{
    for (enum key key = 0; key < KEY_COUNT; key++) {
        const char *value = keys[key].variable ? sbn_variable(keys[key].variable) : NULL;
        if (value && !loading->lines[key] &&
            set_value(loading, key, keys[key].variable, value, error))
            return error->status;
    }
    const cpu_set_t *cpus = &loading->config->worker.cpus;
    int line = loading->lines[WORKER_CPUS];
    if (CPU_COUNT(cpus) == 0 || has_any_of(cpus))
        return SBN_OK;
    sbn_error_set(error, SBN_ERR_ARGUMENT, "%s names no CPU that this process may use",
                  line ? "cpus" : "SYNCBN_WORKER_CPUS");
    return line ? ini_file_blame(loading->path, line, error) : SBN_ERR_ARGUMENT;
}

sbn_status config_load(struct config *config, const char *path, struct sbn_error *error)
{
    *config = (struct config){
        .worker = {log_threshold(), .nccl_library = "libnccl.so.2"},
        .limits = {.connections = 4096, .groups = 256, .memory = 16 * 1024 * MEBIBYTE}};
    struct loading loading = {.config = config, .path = path};
    if (path && ini_file_read(path, take_entry, &loading, error))
        return error->status;
    if (complete_worker(&loading, error) ||
        (loading.section_lines[HTTP_LISTEN] && complete_http(&loading, error)))
        return error->status;
    return loading.section_lines[LISTEN] ? complete_cluster(&loading, error) : SBN_OK;
}

void config_print(const struct config *config)
{
    const struct cluster *cluster = &config->cluster;
    if (config->clustered)
        printf("[cluster]\nlisten = %s\nadvertise = %s\nkey_file = %s\ntransport = %s\n"
               "nccl_library = %s\n\n",
               ADDRESS_TEXT(&cluster->listen), cluster->advertised, config->worker.key_file,
               transport_names[cluster->transport], config->worker.nccl_library);
    if (config->http.port)
        printf("[http]\nlisten = %s\n\n", ADDRESS_TEXT(&config->http));
    const struct worker_config *worker = &config->worker;
    if (CPU_COUNT(&worker->cpus) > 0 || worker->sandbox != SANDBOX_ON) {
        printf("[worker]\n");
        if (CPU_COUNT(&worker->cpus) > 0)
            printf("cpus = %s\n", cpu_list_text(&worker->cpus, &(struct sbn_error){0}));
        printf("sandbox = %s\n\n", sandbox_names[worker->sandbox]);
    }
    printf("[limits]\nconnections_per_user = %" PRIu64 "\ngroups_per_user = %" PRIu64
           "\nmemory_per_user = %" PRIu64 "M\n",
           config->limits.connections, config->limits.groups, config->limits.memory / MEBIBYTE);
}
