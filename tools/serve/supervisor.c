/* `coppice serve`: fetches the model, starts the services, restarts those that die, carries out
 * orders to scale and to restart, and stops them together. */
#include <sys/wait.h>
#include <unistd.h>

#include "../cli/command.h"
#include "../cli/launcher.h"
#include "../cli/run_dir.h"
#include "../hub/download.h"
#include "base/child.h"
#include "base/clock.h"
#include "base/memory.h"
#include "base/version.h"
#include "checkpoint/hub_cache.h"
#include "control.h"
#include "engine/admission.h"
#include "service/service.h"
#include "systemd.h"

enum { POLL_MS = 20 };
enum { DRAIN_GRACE_MS = 5000, BUILD_TIMEOUT_MS = 30000 };
enum { MAX_KILLS_AT_START = 5 };

/* A place for one service, which outlasts the processes that fill it. */
typedef struct {
    Role role;
    pid_t pid;        /* 0 until `start_at` */
    uint64_t boot_id; /* 0 until its lock has been seen */
    double start_at;  /* of this process, or the next */
    int failures;     /* in a row */
    bool is_serving, stands_by;
    bool is_stale;     /* an order wants another process here */
    bool is_for_order; /* started for an order, which fails if it does */
    bool is_retiring;  /* it has been told to stop, and the replica ends with it */
} Replica;

/* The services of one model. The first group's first is the gateway. */
typedef struct {
    ModelSetup setup;
    Replica replicas[MAX_REPLICAS];
    int count, wanted[_Role_ARRAYSIZE];
    bool is_ready;            /* the gateway says so, and knows of every service that is live */
    bool is_in_order;         /* the latest is for this model */
    bool has_room_for_spares; /* in that: for a new worker beside the one that it replaces */
} Group;

typedef struct {
    const Options *options; /* with the run folder */
    Launcher launcher;
    Group groups[MAX_MODELS];

    bool has_been_ready; /* until then, a service's own failure stops the server */
    bool is_draining;    /* a service that stops of its own accord is not replaced */
    double drain_until;

    int listener; /* for orders */
    int client;   /* whose order is being carried out, or -1 */
} Supervisor;

#define EACH_GROUP(group, self)                                                                    \
    for (Group *group = (self)->groups; group < (self)->groups + (self)->options->model_count;     \
         group++)

#define EACH_REPLICA(replica, group)                                                               \
    for (Replica *replica = (Replica *)(group)->replicas;                                          \
         replica < (group)->replicas + (group)->count; replica++)

static void add_replica(Group *group, Role role, bool is_for_order) {
    REQUIRE(group->count < MAX_REPLICAS);
    group->replicas[group->count++] = (Replica){role, .is_for_order = is_for_order};
}

static void remove_replica(Group *group, Replica *replica) {
    memmove(replica, replica + 1,
            (size_t)(group->replicas + --group->count - replica) * sizeof *replica);
}

typedef struct {
    int staying, stale, for_order, retiring;
} RoleCounts;

static RoleCounts counts_of(const Group *group, Role role) {
    RoleCounts counts = {0};
    EACH_REPLICA(replica, group) {
        if (replica->role != role)
            continue;
        counts.staying += !replica->is_retiring;
        counts.stale += replica->is_stale;
        counts.for_order += replica->is_for_order;
        counts.retiring += replica->is_retiring;
    }
    return counts;
}

/* Orders */

static void answer_client(Supervisor *self, const char *failure) {
    if (self->client >= 0)
        control_answer(self->client, failure);
    self->client = -1;
}

static bool check_build_of(const char *program, Error *error) {
    AUTO(buffer_free) Buffer installed = {0};
    Child child;
    if (!child_start(&child, (const char *[]){program, BUILD_ARGUMENT, NULL}, -1, error) ||
        child_finish(&child, clock_ms() + BUILD_TIMEOUT_MS, &installed, error) < 0)
        return false;
    buffer_truncate(&installed, strcspn(buffer_text(&installed), "\n"));
    return strcmp(buffer_text(&installed), coppice_build_text) == 0 ||
           error_set(error,
                     "the server is %s, but %s is installed now as %s; stop the server and start "
                     "it again",
                     coppice_build_text, buffer_text(&installed), program);
}

/* After an upgrade, a new service would take an old one's place and then be refused by the rest. */
static bool check_installed_build(Error *error) {
    bool ok = check_build_of(file_beside_program("coppice").text, error);
    for (Role role = _Role_MIN; ok && role <= _Role_MAX; role++)
        ok = check_build_of(launcher_program(role).text, error);
    return ok;
}

/* An encoder has no decode worker to count. */
static int workers_ordered(const Group *group, const Order *order, Role role) {
    return group->wanted[role] ? order->workers[role] ?: group->wanted[role] : 0;
}

static bool check_growth(const Group *group, const Order *order, Error *error) {
    int more[_Role_ARRAYSIZE] = {0};
    for (Role role = ROLE_PREFILL; role <= ROLE_DECODE; role++)
        more[role] = workers_ordered(group, order, role) - group->wanted[role];
    return (more[ROLE_PREFILL] <= 0 && more[ROLE_DECODE] <= 0) ||
           admission_has_room(group->setup.options.run_dir, more, error);
}

/* The old cache is gone by the time that a new one finds the model's files to be another's. */
static bool check_model(const Group *group, Error *error) {
    Identity identity = identity_take(ROLE_CACHE, &group->setup.options);
    return identity_check(&identity, group->setup.options.run_dir, error);
}

/* The error says which model, where there are several. */
static bool blame(const Group *group, Error *error) {
    const char *name = options_model_label(&group->setup.options);
    return name && error_wrap(error, "%s", name);
}

/* Marks those that the order is for. */
static bool choose_groups(Supervisor *self, const Order *order, Error *error) {
    int named = -1;
    if (*order->model && !options_require_model(self->options, order->model, &named, error))
        return false;
    if (named >= 0 && order->restarts[ROLE_GATEWAY] && options_has_several(self->options))
        return error_set(error, "the gateway serves every model, so leave out --model");
    bool decodes = false;
    EACH_GROUP(group, self) {
        group->is_in_order = named < 0 || group == &self->groups[named];
        decodes |= group->is_in_order && group->wanted[ROLE_DECODE];
    }
    return decodes || !(order->workers[ROLE_DECODE] || order->restarts[ROLE_DECODE]) ||
           error_set(error, "a model that embeds or reranks has no decode worker");
}

static void begin_order(Group *group, const Order *order) {
    const int spares[_Role_ARRAYSIZE] = {[ROLE_PREFILL] = order->restarts[ROLE_PREFILL],
                                         [ROLE_DECODE] = order->restarts[ROLE_DECODE]};
    group->has_room_for_spares =
        admission_has_room(group->setup.options.run_dir, spares, &(Error){0});
    for (Role role = ROLE_PREFILL; role <= ROLE_DECODE; role++)
        group->wanted[role] = workers_ordered(group, order, role);
    EACH_REPLICA(replica, group) {
        if (!order->restarts[replica->role])
            continue;
        replica->is_stale = replica->pid;
        replica->is_for_order = !replica->pid;
        if (!replica->pid) /* no more back-off: the cause may have been mended */
            replica->start_at = replica->failures = 0;
    }
}

/* Refuses, with nothing changed, one that is known not to work. */
static bool take_order(Supervisor *self, const Order *order, Error *error) {
    if (self->is_draining)
        return error_set(error, "the server is shutting down");
    bool is_busy = self->client >= 0;
    EACH_GROUP(group, self)
        EACH_REPLICA(replica, group)
            is_busy |= replica->is_retiring || replica->is_stale;
    if (is_busy)
        return error_set(error, "the server is still carrying out the last order");
    if (!choose_groups(self, order, error) || !check_installed_build(error))
        return false;
    EACH_GROUP(group, self)
        if (group->is_in_order && (!check_growth(group, order, error) ||
                                   (order->restarts[ROLE_CACHE] && !check_model(group, error))))
            return blame(group, error);
    EACH_GROUP(group, self)
        if (group->is_in_order)
            begin_order(group, order);
    return true;
}

static void take_orders(Supervisor *self) {
    Order order;
    for (int client; (client = control_accept(self->listener, &order)) >= 0;) {
        Error error;
        if (self->client >= 0 && control_has_left(self->client))
            answer_client(self, NULL);
        if (take_order(self, &order, &error))
            self->client = client;
        else
            control_answer(client, error.text);
    }
}

/* A stale one, else one that is not serving, else the latest. */
static void retire_one(Group *group, Role role) {
    Replica *chosen = NULL;
    int best = 0;
    EACH_REPLICA(replica, group) {
        int rank = 2 * replica->is_stale + !replica->is_serving;
        if (replica->role == role && !replica->is_retiring && rank >= best)
            chosen = replica, best = rank;
    }
    REQUIRE(chosen);
    *chosen = (Replica){role, chosen->pid, chosen->boot_id, .is_retiring = true};
    if (chosen->pid)
        launcher_signal(chosen->pid, SIGTERM);
    else
        remove_replica(group, chosen);
}

static bool starts_spares(const Group *group, Role role) {
    return !role_is_worker(role) || group->has_room_for_spares;
}

static void retire_surplus(Group *group, Role role) {
    RoleCounts counts = counts_of(group, role);
    int kept = group->wanted[role] - (counts.stale && !starts_spares(group, role));
    for (; counts.staying > kept && !counts.for_order; counts = counts_of(group, role))
        retire_one(group, role);
}

static void add_missing(Group *group, Role role) {
    RoleCounts counts = counts_of(group, role);
    int wanted = group->wanted[role] + (counts.stale && starts_spares(group, role));
    for (int count = counts.staying; count < wanted; count++)
        add_replica(group, role, true);
}

/* Stale ones go one at a time, each once its replacement is serving, or else before that starts if
 * there is no room for both. Nothing is added while one that is retiring still has its memory. */
static void adjust(Group *group) {
    static const Role roles[] = {ROLE_TOKENIZER, ROLE_PREFILL, ROLE_DECODE};
    int retiring = 0;
    for (size_t i = 0; i < COUNT_OF(roles); i++) {
        retire_surplus(group, roles[i]);
        retiring += counts_of(group, roles[i]).retiring;
    }
    for (size_t i = 0; i < COUNT_OF(roles) && !retiring; i++)
        add_missing(group, roles[i]);
}

/* There can't be two at once. Its successor starts when it has gone. */
static void stop_if_stale(Replica *replica) {
    if (replica->is_stale && !replica->is_for_order) {
        launcher_signal(replica->pid, SIGTERM);
        replica->is_for_order = true;
    }
}

/* Starting */

/* Until the server has been ready, one that stands by has yet to show that it can start. */
static void read_locks(const Supervisor *self, Group *group) {
    int count, live_peers = 0, ready_peers = 0;
    AUTO_FREE Holder *holders = locks_list(group->setup.options.run_dir, &count);
    for (const Holder *holder = holders; holder < holders + MAX(count, 0); holder++) {
        const Record *record = &holder->record;
        bool is_live = holder->presence == PRESENCE_LIVE;
        if (is_live && holder->role == ROLE_GATEWAY && record->pid == self->groups->replicas->pid)
            ready_peers = record->ready_peers;
        EACH_REPLICA(replica, group) {
            if (!replica->pid || record->pid != replica->pid || holder->role != replica->role)
                continue;
            replica->boot_id = record->boot_id;
            replica->stands_by = record->phase == PHASE_STANDBY;
            live_peers += is_live && replica->role != ROLE_GATEWAY && !replica->stands_by;
            if (replica->is_serving)
                continue;
            replica->is_serving =
                record->phase == PHASE_SERVING || (replica->stands_by && self->has_been_ready);
            replica->is_for_order &= !replica->is_serving || replica->is_stale;
        }
    }
    group->is_ready = ready_peers && ready_peers >= live_peers;
}

static void back_off(Replica *replica) {
    replica->start_at = clock_ms() + restart_delay_ms(replica->failures);
}

/* A later gateway waits for one worker of each role, since others may be scaled away or failing. A
 * later cache sets memory aside for the workers that there are, and for no fewer than at first. */
static pid_t start(Supervisor *self, const Group *group, Role role, Error *error) {
    Options options = *self->options;
    if (role != ROLE_GATEWAY)
        options.only_model = options_model_label(&group->setup.options);
    if (!options_has_several(&options)) { /* whose shares of the memory are fixed */
        options.prefill_workers = MAX(options.prefill_workers, group->wanted[ROLE_PREFILL]);
        options.decode_workers = MAX(options.decode_workers, group->wanted[ROLE_DECODE]);
    }
    if (role == ROLE_GATEWAY && self->has_been_ready)
        options.prefill_workers = options.decode_workers = 1;
    return launcher_spawn(&self->launcher, role, &options, error);
}

/* Starts and retires what is due. */
static bool reconcile(Supervisor *self, Group *group, Error *error) {
    read_locks(self, group);
    if (!self->is_draining)
        adjust(group);
    EACH_REPLICA(replica, group) {
        if (role_is_single(replica->role))
            stop_if_stale(replica);
        if (replica->pid || clock_ms() < replica->start_at)
            continue;
        replica->start_at = clock_ms();
        replica->pid = start(self, group, replica->role, error);
        if (!replica->pid && !self->has_been_ready)
            return false;
        if (!replica->pid) {
            log_error("%s", error->text);
            replica->failures++;
            back_off(replica);
        }
    }
    return true;
}

/* Deaths */

static const char *run_dir_of(const Group *group, Role role) {
    return role == ROLE_GATEWAY ? group->setup.options.server_dir : group->setup.options.run_dir;
}

/* One that a signal ended may have had no chance to write its own. */
static void keep_report(const Group *group, const Replica *replica, int status, const Error *how) {
    const char *server_dir = group->setup.options.server_dir;
    if (WIFSIGNALED(status)) {
        Record record =
            locks_look(run_dir_of(group, replica->role), replica->role, replica->boot_id).record;
        record.boot_id = replica->boot_id ?: (uint64_t)replica->pid;
        record.pid = replica->pid;
        death_record(server_dir, replica->role, &record, how->text);
    }
    reports_keep(server_dir);
}

/* The services that were running stay as they are. One that was stopped first is still wanted. */
static void give_up_order(Group *group, Replica *failed) {
    Role role = failed->role;
    EACH_REPLICA(replica, group)
        replica->is_stale = false;
    if (!role_is_single(role) && starts_spares(group, role) && counts_of(group, role).staying > 1) {
        remove_replica(group, failed);
        group->wanted[role] = MIN(group->wanted[role], counts_of(group, role).staying);
    }
}

static void explain_lost_order(const Group *group, const Replica *failed, Error *how) {
    Error cause =
        locks_read_last(run_dir_of(group, failed->role), failed->role, failed->pid).failure;
    if (*cause.text)
        error_format(how, "a new %s service could not start: %.*s", role_name(failed->role),
                     (int)sizeof cause.text, cause.text);
    else
        error_prepend(how, "a new service could not start; the server's log says why");
}

/* A worker that is paused would keep the dead cache's memory, and its successor waiting. */
static void resume_workers(const Group *group) {
    EACH_REPLICA(replica, group) {
        if (replica->pid && role_is_worker(replica->role))
            kill(replica->pid, SIGCONT);
    }
}

/* `how` is as launcher_wait() gave it. False if the server can't start. */
static bool note_end(Supervisor *self, Group *group, Replica *replica, Error *how) {
    const Launched *ended = &self->launcher.ended;
    const Replica last = *replica;
    bool is_fault = status_is_fault(ended->status),
         is_killed = !is_fault && WIFSIGNALED(ended->status);
    log_set_model(last.role == ROLE_GATEWAY ? NULL : options_model_label(&group->setup.options));
    keep_report(group, replica, ended->status, how);
    if (last.role == ROLE_CACHE)
        resume_workers(group);

    bool is_setback = last.is_serving ? is_fault : is_fault || is_killed;
    bool was_stable = last.is_serving && (!is_fault || clock_ms() - last.start_at > STABLE_MS);
    *replica = (Replica){last.role, .failures = (was_stable ? 0 : last.failures) + is_setback,
                         .is_for_order = last.is_for_order};
    bool can_not_start = !last.is_serving && (is_fault || replica->failures >= MAX_KILLS_AT_START);
    if (can_not_start && !self->has_been_ready)
        return last.role != ROLE_GATEWAY && blame(group, how);
    if (last.is_retiring || (self->is_draining && !ended->status && last.role != ROLE_GATEWAY)) {
        remove_replica(group, replica);
        if (ended->status)
            log_warning("%s", how->text);
        return true;
    }
    back_off(replica);
    if (can_not_start && last.is_for_order) {
        log_error("%s", how->text);
        replica->is_for_order = false;
        give_up_order(group, replica);
        explain_lost_order(group, &last, how);
        blame(group, how);
        answer_client(self, how->text);
    } else if (replica->failures) {
        log_warning("%s; starting another in %.1f s", how->text,
                    (replica->start_at - clock_ms()) / 1e3);
    } else {
        log_write(is_killed ? LOG_WARNING : LOG_INFO, "%s; starting another", how->text);
    }
    return true;
}

static bool find_and_note_end(Supervisor *self, Error *how) {
    bool ok = true;
    pid_t pid = self->launcher.ended.pid;
    EACH_GROUP(group, self)
        EACH_REPLICA(replica, group)
            if (replica->pid == pid)
                ok = note_end(self, group, replica, how);
    log_set_model(NULL);
    return ok;
}

/* The loop */

/* Whether every service that is wanted is serving, and no other is running. */
static bool is_settled(const Group *group) {
    bool is = true;
    EACH_REPLICA(replica, group)
        is &= (replica->is_serving || (replica->stands_by && !replica->is_for_order)) &&
              !replica->is_stale && !replica->is_retiring;
    return is;
}

/* Where a client on this machine reaches the gateway. The caller frees it. */
static char *url_of(const Options *options) {
    const char *host = strcmp(options->host, "0.0.0.0") == 0 ? "127.0.0.1"
                       : strcmp(options->host, "::") == 0    ? "::1"
                                                             : options->host;
    bool bare_ipv6 = strchr(host, ':') && host[0] != '[';
    return xasprintf(bare_ipv6 ? "http://[%s]:%d" : "http://%s:%d", host, options->port);
}

static void announce(const Options *options) {
    AUTO_FREE char *url = url_of(options);
    for (int i = 0; i < options->model_count; i++)
        printf("%s %s", i ? "," : "Serving", options_name_at(options, i));
    printf(" at %s/v1\n", url);
    fflush(stdout);
}

static void note_readiness(Supervisor *self) {
    if (!self->has_been_ready) {
        announce(self->options);
        systemd_notify("READY=1");
    }
    self->has_been_ready = true;
    self->launcher.watched = self->listener; /* earlier orders have waited until now */
    answer_client(self, NULL);
}

/* Only the gateway is told: the rest must work on until it is done. False if there is nothing to
 * wait for. */
static bool begin_to_drain(Supervisor *self) {
    pid_t gateway = self->groups->replicas->pid;
    if (self->launcher.stop_signal != SIGTERM || self->is_draining || !gateway)
        return false;
    self->is_draining = true;
    self->drain_until = clock_ms() + self->options->drain_timeout * 1000.0 + DRAIN_GRACE_MS;
    launcher_signal(gateway, SIGTERM);
    return true;
}

/* True when asked to stop; false when a service can't start. */
static bool supervise(Supervisor *self, Error *error) {
    const Launched *ended = &self->launcher.ended;
    while (!self->is_draining || clock_ms() < self->drain_until) {
        if (self->has_been_ready)
            take_orders(self);
        /* An order for one model is done whatever state the others are in. */
        bool is_steady = !self->is_draining, is_done = is_steady;
        EACH_GROUP(group, self) {
            if (!reconcile(self, group, error))
                return false;
            is_steady &= is_settled(group);
            is_done &= !group->is_in_order || (is_settled(group) && group->is_ready);
        }
        if (is_done)
            note_readiness(self);
        bool can_sleep = is_steady && self->has_been_ready && self->client < 0;
        LauncherEvent event = launcher_wait(&self->launcher, can_sleep ? -1 : POLL_MS, error);
        if (event == LAUNCHER_STOP_ASKED) {
            log_stop(self->launcher.stop_signal);
            systemd_notify("STOPPING=1");
        }
        if (event == LAUNCHER_STOP_ASKED && !begin_to_drain(self))
            return true;
        if (event != LAUNCHER_CHILD_ENDED)
            continue;
        if (self->is_draining && ended->role == ROLE_GATEWAY)
            return true;
        if (!find_and_note_end(self, error))
            return false;
    }
    return true;
}

/* The cache and the tokenizer start together, and the first to fail ends the start. So where the
 * files of both are missing, neither is left to say so. */
static bool check_files(const Options *options, Error *error) {
    static const char *const needs[] = {"config.json", "*.safetensors", "tokenizer.json"};
    AUTO_FREE char *folder = checkpoint_locate(options->model, options->revision, &(Error){0});
    bool can_list = folder && file_is_folder(folder) && access(folder, R_OK) == 0;
    AUTO(buffer_free) Buffer missing = {0};
    int count = 0;
    for (size_t i = 0; can_list && i < COUNT_OF(needs); i++) {
        AUTO(buffer_free) Buffer found = file_glob(folder, needs[i]);
        if (!found.length)
            buffer_printf(&missing, "%s%s", count++ ? ", " : "", needs[i]);
    }
    return count < 2 || error_set(error, "the folder %s lacks %s", folder, missing.data);
}

/* Its task can be told only once its files are there. */
static bool add_group(Supervisor *self, int index, Error *error) {
    Group *group = &self->groups[index];
    const Options *options = &group->setup.options;
    model_setup(&group->setup, self->options, index);
    if (!download_if_missing(options->model, options->revision, error) ||
        !check_files(options, error))
        return blame(group, error);
    model_setup(&group->setup, self->options, index);
    group->is_in_order = true;
    group->wanted[ROLE_GATEWAY] = index == 0;
    group->wanted[ROLE_TOKENIZER] = group->wanted[ROLE_CACHE] = 1;
    group->wanted[ROLE_PREFILL] = options->prefill_workers;
    group->wanted[ROLE_DECODE] = group->setup.task == TASK_GENERATE ? options->decode_workers : 0;
    for (Role role = _Role_MIN; role <= _Role_MAX; role++)
        for (int i = 0; i < group->wanted[role]; i++)
            add_replica(group, role, false);
    return true;
}

static bool serve(Options *options, Error *error) {
    AUTO_FREE Supervisor *self = xcalloc(1, sizeof *self);
    self->options = options;
    self->client = -1;
    for (int i = 0; i < options->model_count; i++)
        if (!add_group(self, i, error))
            return false;
    launcher_init(&self->launcher);
    self->launcher.cache_seconds = options->disk_cache ? options->drain_timeout : 0;
    RunDir dir;
    if (!run_dir_open(&dir, options->run_dir, error))
        return false;
    dir.models = options_has_several(options) ? options->model_count : 0;
    AUTO_FREE char *url = url_of(options);
    run_dir_publish(&dir, url);
    options->run_dir = dir.path;
    EACH_GROUP(group, self)
        model_setup(&group->setup, options, (int)(group - self->groups));
    self->listener = control_listen(dir.path, error);
    bool ok = self->listener >= 0 && supervise(self, error);
    log_set_model(NULL);
    answer_client(self, "the server stopped before it was done");
    file_close(&self->listener);
    launcher_stop(&self->launcher);
    reports_keep(dir.path);
    run_dir_close(&dir);
    return ok;
}

Status serve_command(int count, char **arguments, Error *error) {
    Options options;
    const char *model = NULL;
    Syntax syntax = {"coppice serve MODEL [options]", .operand = &model, .options = &options,
                     .operand_is_model = true, .takes_models = true};
    if (!command_parse(&syntax, count, arguments, error))
        return STATUS_USAGE;
    if (!options.model)
        return usage_error(error,
                           "MODEL or --model is required: a folder, or a Hugging Face name such as "
                           "HuggingFaceTB/SmolLM2-360M-Instruct");
    if (options.only_model)
        return usage_error(error, "--only-model is for a service that you start yourself");
    log_configure("serve", options.log_level);
    log_start(options.log_format);
    bool ok = serve(&options, error);
    if (!ok && options.log_format == LOG_JSON) {
        log_error("%s", error->text);
        *error = (Error){0}; /* it has been said */
    }
    log_finish();
    return ok ? STATUS_OK : STATUS_FAILED;
}
