#include "service/service.h"

#include <errno.h>
#include <inttypes.h>
#include <malloc.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/arguments.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/profile.h"
#include "base/version.h"
#include "service/timer.h"

enum { HELLO_MS = 500, HELLO_RETRY_MS = 10 };
enum { TICK_MS = 200 }; /* within a nap of the watchdog's */
enum { STANDBY_POLL_MS = 50 };

static const int stop_numbers[] = {SIGTERM, SIGINT};

sigset_t service_stop_signals(void) {
    sigset_t signals;
    sigemptyset(&signals);
    for (size_t i = 0; i < COUNT_OF(stop_numbers); i++)
        sigaddset(&signals, stop_numbers[i]);
    return signals;
}

/* Unloading: see residency.h */

/* A stop signal must not be lost on the way: one that has come is handled in the loop's last turn,
 * and a later one waits for the new program. */
static void begin_to_unload(Service *service) {
    sigset_t signals = service_stop_signals();
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    service->is_stopped = true;
    event_base_loopexit(service->events, &(struct timeval){.tv_usec = 1000});
}

/* True if the model is not wanted. The tokenizer stays, so that a request is checked, and its
 * stream begun, while the model loads. */
static bool follow_residency(Service *service) {
    bool was_unloaded = service->is_unloaded;
    if (service->role == ROLE_GATEWAY || service->is_stopped)
        return was_unloaded;
    service->is_unloaded = !residency_is_wanted(&service->options);
    if (service->is_unloaded && role_holds_model(service->role))
        begin_to_unload(service);
    else if (service->is_unloaded && !was_unloaded)
        malloc_trim(0);
    return service->is_unloaded;
}

/* With the same process id, so that it takes no supervisor, and the same build, whatever has been
 * installed since. The arguments are the kernel's: in a bundle, the program is a loader's operand.
 */
static int start_afresh(void) {
    Buffer words = {0};
    Error error;
    bool is_read = file_read_text("/proc/self/cmdline", &words, &error);
    AUTO_FREE char **arguments = names_to_array(&words);
    log_finish();
    closefrom(STDERR_FILENO + 1);
    if (is_read)
        execv("/proc/self/exe", arguments);
    log_error("can't start afresh: %s", is_read ? strerror(errno) : error.text);
    return STATUS_START_AGAIN;
}

/* A stop signal ends the wait, with the process. */
static void stand_by(Service *service) {
    bool is_of_use = service->role != ROLE_DECODE || service->task == TASK_GENERATE;
    while (!is_of_use || !residency_is_wanted(&service->options)) {
        service->lock.record->phase = PHASE_STANDBY;
        watchdog_note_progress();
        usleep((is_of_use ? STANDBY_POLL_MS : TICK_MS) * 1000);
    }
    service->lock.record->phase = PHASE_STARTING;
}

/* Joining */

/* The pools are shared or on a device, and so are not among the pages that count. */
void service_measure_self(Hello *hello) {
    char line[128], *rest = strchrnul(file_read_line("/proc/self/statm", line, sizeof line), ' ');
    uint64_t resident = strtoull(rest, &rest, 10), shared = strtoull(rest, NULL, 10);
    hello->resident_bytes = (resident - shared) * (uint64_t)sysconf(_SC_PAGESIZE);
    hello->cpu_seconds = clock_cpu_ms() / 1000;
}

bool service_check_peers(const Service *service, Error *error) {
    return identity_check(&service->lock.record->identity, service->options.run_dir, error);
}

static void send_hello(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    Service *service = argument;
    service_measure_self(&service->hello);
    if (service->before_hello)
        service->before_hello(service->context);
    Envelope envelope = {.which_body = Envelope_hello_tag, .hello = service->hello};
    bool sent = bus_send(service->gateway, 0, &envelope, NULL, 0);
    if (sent && !service->hello.leaving && service->role != ROLE_TOKENIZER)
        service->lock.record->phase = PHASE_SERVING;
    timer_start(service->next_hello, sent ? HELLO_MS : HELLO_RETRY_MS);
}

/* A tokenizer may have waited long for a gateway, so it looks at its peers again. */
static bool is_still_among_peers(Service *service) {
    Error error;
    bool is = service_check_peers(service, &error);
    if (!is)
        service_fail(service, &error);
    return is;
}

/* Before the work, so that the line is there if that is the end of the process. A message with no
 * payload, like a Publish, only changes work that the service has. */
static void log_work(const Message *message) {
    const Envelope *envelope = message->envelope;
    if (!message->payload_bytes || envelope->which_body == Envelope_publish_tag)
        return;
    for (const char *rest = envelope->request_ids; *rest; rest += *rest == ' ') {
        int length = (int)strcspn(rest, " ");
        RequestId id;
        snprintf(id.text, sizeof id.text, "%.*s", length, rest);
        log_request(LOG_INFO, &id, "took request %016" PRIx64, envelope->request);
        rest += length;
    }
}

static void on_message(void *context, const Message *message) {
    Service *service = context;
    const Envelope *envelope = message->envelope;
    pb_size_t kind = envelope->which_body;
    if (kind == Envelope_dismiss_tag) {
        service_stop(service);
    } else if (kind == Envelope_flush_tag) {
        bus_send(service->gateway, 0, envelope, NULL, 0);
    } else if (kind == Envelope_failure_tag) {
        Error error;
        error_format(&error, "the gateway has refused it: %s", envelope->failure.text);
        service_fail(service, &error);
    } else if (kind == Envelope_welcome_tag) {
        /* A tokenizer serves, and so may replace another, only once its vocabulary is taken. */
        if (!service->hello.leaving)
            service->lock.record->phase = PHASE_SERVING;
        is_still_among_peers(service);
    } else if (kind != Envelope_ask_vocabulary_tag || is_still_among_peers(service)) {
        watchdog_note_progress();
        log_work(message);
        death_set_requests(&envelope->request, envelope->request != 0);
        service->handler(service->context, message);
        death_set_requests(NULL, 0);
    }
}

bool service_join(Service *service, BusHandler *handler, void *context, Error *error) {
    BusConfig config = {service->events, service->options.run_dir, role_name(ROLE_GATEWAY),
                        on_message, service};
    service->handler = handler;
    service->context = context;
    service->gateway = bus_connect(&config, service->boot_id, error);
    if (!service->gateway)
        return false;
    service->hello.role = service->role;
    service->hello.pid = getpid();
    snprintf(service->hello.version, sizeof service->hello.version, "%s", coppice_version);
    snprintf(service->hello.build, sizeof service->hello.build, "%s", coppice_build);
    service->next_hello = evtimer_new(service->events, send_hello, service);
    send_hello(-1, 0, service);
    return true;
}

/* Leaving */

void service_stop(Service *service) {
    service->is_stopped = true;
    event_base_loopbreak(service->events);
}

void service_fail(Service *service, const Error *error) {
    service->lock.record->failure = *error;
    if (service->role == ROLE_CACHE && !service->gateway)
        residency_report(&service->options, &(LoadFailure){service->lacks_memory, *error});
    death_by_error(error);
    service->status = 1;
    service_stop(service);
}

void service_start_again(Service *service, const char *reason) {
    if (follow_residency(service))
        return;
    if (!service->hello.leaving) {
        log_warning("%s", reason);
        service->status = STATUS_START_AGAIN;
    }
    service_stop(service);
}

static bool has_requests_to_wait_for(const Service *service) {
    return service->role == ROLE_GATEWAY ||
           (service->gateway && locks_has_single(service->options.run_dir, ROLE_GATEWAY));
}

static void on_deadline(evutil_socket_t fd, short what, void *service) {
    (void)fd, (void)what;
    service_stop(service);
}

/* A second SIGTERM changes nothing: an init system may send one beside that of `coppice serve`. */
static void on_stop_signal(evutil_socket_t number, short what, void *argument) {
    (void)what;
    Service *service = argument;
    if (!service->is_interrupted || number == SIGINT)
        log_stop(number);
    service->is_interrupted = true;
    if (number == SIGINT || !has_requests_to_wait_for(service)) {
        service_stop(service);
    } else if (!service->hello.leaving) {
        service->hello.leaving = true;
        service->lock.record->phase = PHASE_LEAVING;
        REQUIRE(event_base_once(service->events, -1, EV_TIMEOUT, on_deadline, service,
                                &(struct timeval){.tv_sec = service->options.drain_timeout}) == 0);
        if (service->gateway)
            send_hello(-1, 0, service);
    }
}

/* Until the loop runs, so that a long load can be interrupted. With no handler, a container's first
 * process would not get the signal at all. */
static void exit_at_once(int number) {
    /* NOLINTBEGIN(bugprone-signal-handler): the log is made for that */
    log_stop(number);
    log_finish();
    /* NOLINTEND(bugprone-signal-handler) */
    _exit(0);
}

/* Running */

static void on_tick(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    Service *service = argument;
    watchdog_note_progress();
    follow_residency(service);
    if (service->hello.leaving && !has_requests_to_wait_for(service))
        service_stop(service);
}

void service_run(Service *service) {
    for (size_t i = 0; i < COUNT_OF(stop_numbers) && !service->stop_signals[i]; i++) {
        service->stop_signals[i] =
            evsignal_new(service->events, stop_numbers[i], on_stop_signal, service);
        REQUIRE(service->stop_signals[i] && event_add(service->stop_signals[i], NULL) == 0);
    }
    if (service->role == ROLE_GATEWAY)
        service->lock.record->phase = PHASE_SERVING;
    /* A worker that has not joined runs the loop to attach, which opens its device. */
    watchdog_trust_cpu_time(role_is_worker(service->role) && !service->gateway);
    if (!service->is_stopped)
        event_base_dispatch(service->events);
    watchdog_trust_cpu_time(true);
}

static void run_body(Service *service, ServiceBody *body) {
    service->events = event_base_new();
    REQUIRE(service->events);
    service->tick = timer_every(service->events, TICK_MS, on_tick, service);

    Error error;
    profile_open(service->options.server_dir, role_name(service->role),
                 service->lock.record->model);
    if (!service_check_peers(service, &error) || !body(service, &error))
        service_fail(service, &error);
    profile_close();

    struct event *owned[] = {service->tick, service->next_hello, service->stop_signals[0],
                             service->stop_signals[1]};
    for (size_t i = 0; i < COUNT_OF(owned); i++)
        if (owned[i])
            event_free(owned[i]);
    bus_close(service->gateway);
    event_base_free(service->events);
}

static bool run_locked(Service *service, ServiceBody *body, Error *error) {
    const Options *options = &service->options;
    Identity identity = identity_take(service->role, options);
    if (!file_make_folders(options->run_dir, 0700, error) ||
        !lock_take(&service->lock, options->run_dir, service->role, service->boot_id, &identity,
                   error))
        return false;
    Record *record = service->lock.record;
    if (service->role != ROLE_GATEWAY)
        snprintf(record->model, sizeof record->model, "%s", options_model_label(options) ?: "");
    record->task = service->task;
    death_prepare(options->server_dir, service->role, record);
    watchdog_start(options->hang_timeout, record);
    if (role_holds_model(service->role))
        stand_by(service);
    run_body(service, body);
    watchdog_stop();
    death_forget();
    lock_give(&service->lock);
    return true;
}

/* Narrows the options to the model that this process serves. */
static bool choose_model(Service *service, ModelSetup *setup, Error *error) {
    Options *options = &service->options;
    options->server_dir = options->run_dir;
    service->server = *options;
    if (service->role == ROLE_GATEWAY && options_has_several(options))
        return true;
    int index = 0;
    if (options->only_model && !options_require_model(options, options->only_model, &index, error))
        return error_wrap(error, "--only-model");
    model_setup(setup, options, index);
    *options = setup->options;
    service->task = setup->task;
    log_set_model(options_model_label(options));
    return true;
}

int service_main(Role role, int argc, char **argv, ServiceBody *body) {
    Service service = {.role = role, .boot_id = bus_new_boot_id()};
    Error error;
    signal(SIGPIPE, SIG_IGN);
    for (size_t i = 0; i < COUNT_OF(stop_numbers); i++)
        signal(stop_numbers[i], exit_at_once);
    sigset_t signals = service_stop_signals();
    sigprocmask(SIG_UNBLOCK, &signals, NULL);
    prctl(PR_SET_NAME, program_invocation_short_name); /* which start_afresh() loses */
    log_configure(role_name(role), LOG_INFO);
    if (argc == 2 && strcmp(argv[1], BUILD_ARGUMENT) == 0) {
        puts(coppice_build_text);
        return 0;
    }
    char usage[80];
    snprintf(usage, sizeof usage, "coppice-%s --model MODEL --run-dir DIR [options]",
             role_name(role));
    Syntax syntax = {usage, .options = &service.options, .takes_models = true};
    if (!command_parse(&syntax, argc - 1, argv + 1, &error)) {
        log_error("%s", error.text);
        return 2;
    }
    log_configure(role_name(role), service.options.log_level);
    log_start(service.options.log_format);
    const Options *options = &service.options;
    if (!options->model || !options->run_dir) {
        log_error("--%s is required", options->model ? "run-dir" : "model");
        return 1;
    }
    if (role != ROLE_GATEWAY && options_has_several(options) && !options->only_model)
        return service_run_each_model(role, options);
    ModelSetup setup;
    if (!choose_model(&service, &setup, &error) || !run_locked(&service, body, &error)) {
        log_error("%s", error.text);
        return 1;
    }
    bool stays = service.is_unloaded && role_holds_model(role) && !service.is_interrupted;
    return stays && !service.status ? start_afresh() : service.status;
}
