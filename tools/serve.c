/* `coppice serve`: fetches the model, starts the services, and stops them together. */
#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "command.h"
#include "download.h"
#include "http.h"
#include "run_dir.h"
#include "supervisor.h"

enum { HEALTH_POLL_MS = 50, HEALTH_TIMEOUT_MS = 1000 };

/* Where a client on this machine reaches the gateway. */
static char *local_url(const Options *options) {
    const char *host = strcmp(options->host, "0.0.0.0") == 0 ? "127.0.0.1"
                       : strcmp(options->host, "::") == 0    ? "::1"
                                                             : options->host;
    bool bare_ipv6 = strchr(host, ':') && host[0] != '[';
    return xasprintf(bare_ipv6 ? "http://[%s]:%d" : "http://%s:%d", host, options->port);
}

/* Another server may hold the port, so a healthy answer counts only if it names a child of ours. */
static bool is_ready(const Supervisor *supervisor, const char *url) {
    char *health_url = xasprintf("%s/health", url);
    HttpRequest request = {.url = health_url, .timeout_ms = HEALTH_TIMEOUT_MS, .direct = true};
    HttpResponse response;
    Http *http = http_new();
    Error ignored;
    json_object *health = NULL;
    if (http_send(http, &request, &response, &ignored) && response.status == 200)
        json_parse(buffer_text(response.body), response.body->length, &health, &ignored);
    bool ours = false;
    json_object *services = json_member(health, "services");
    for (size_t i = 0; i < json_count(services); i++) {
        json_object *pid = json_member(json_object_array_get_idx(services, i), "pid");
        ours |= supervisor_has_child(supervisor, json_object_get_int(pid));
    }
    json_object_put(health);
    http_free(http);
    free(health_url);
    return ours;
}

static bool start_services(Supervisor *supervisor, const Options *options, const char *run_dir,
                           Error *error) {
    const struct {
        Role role;
        int count;
    } plan[] = {
        {ROLE_GATEWAY, 1},
        {ROLE_CACHE, 1},
        {ROLE_TOKENIZER, 1},
        {ROLE_PREFILL, options->prefill_workers},
        {ROLE_DECODE, options->decode_workers},
    };
    REQUIRE(setenv("COPPICE_RUN_DIR", run_dir, 1) == 0);
    for (size_t i = 0; i < COUNT_OF(plan); i++)
        for (int started = 0; started < plan[i].count; started++)
            if (!supervisor_start(supervisor, plan[i].role, run_dir, error))
                return false;
    return true;
}

/* True when asked to stop; false when a service ended. */
static bool supervise(Supervisor *supervisor, const Options *options, Error *error) {
    char *url = local_url(options);
    bool ready = false;
    SupervisorEvent event;
    while ((event = supervisor_wait(supervisor, ready ? -1 : HEALTH_POLL_MS, error)) ==
           SUPERVISOR_QUIET) {
        if (!ready && is_ready(supervisor, url)) {
            ready = true;
            printf("Serving %s at %s/v1\n", options->model, url);
            fflush(stdout);
        }
    }
    free(url);
    return event == SUPERVISOR_STOP_ASKED;
}

static bool serve(const Options *options, Error *error) {
    if (!download_if_missing(options->model, error))
        return false;
    Supervisor supervisor;
    supervisor_init(&supervisor);
    RunDir dir;
    if (!run_dir_open(&dir, options->run_dir, error))
        return false;
    bool ok = start_services(&supervisor, options, dir.path, error) &&
              supervise(&supervisor, options, error);
    supervisor_stop(&supervisor);
    run_dir_close(&dir);
    return ok;
}

Status serve_command(int count, char **arguments, Error *error) {
    Options options;
    if (!options_parse(&options, count, arguments, error))
        return STATUS_USAGE;
    if (options.help) {
        puts("usage: coppice serve --model MODEL [options]\n");
        options_print_help(stdout);
        return STATUS_OK;
    }
    if (!options.model) {
        error_format(error, "--model is required: a folder, or a Hugging Face name such as "
                            "HuggingFaceTB/SmolLM2-360M-Instruct");
        return STATUS_USAGE;
    }
    log_configure("serve", options.log_level);
    return serve(&options, error) ? STATUS_OK : STATUS_FAILED;
}
