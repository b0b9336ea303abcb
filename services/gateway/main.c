/* The gateway: HTTP on one side, the other four services of each model on the other. */
#include "http/routes.h"
#include "service/timer.h"

typedef struct {
    Service *service;
    Api api;
    bool is_draining;
} Gateway;

static bool is_idle(const Api *api) {
    return served_are_idle(&api->models) && !api->unanswered;
}

static void on_check(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    Gateway *gateway = argument;
    Service *service = gateway->service;
    if (service->hello.leaving && !gateway->is_draining && !is_idle(&gateway->api))
        log_info("finishing the running requests, for up to %d s", service->options.drain_timeout);
    gateway->is_draining = service->hello.leaving;
    served_check(&gateway->api.models);
    if (gateway->is_draining && is_idle(&gateway->api))
        service_stop(service);
}

static void on_sampling(evutil_socket_t fd, short what, void *api) {
    (void)fd, (void)what;
    monitor_tick(((Api *)api)->monitor);
    relay_trim(api);
}

/* Closes `http`. */
static bool serve(Gateway *gateway, HttpServer *http, Error *error) {
    Service *service = gateway->service;
    const Options *options = &service->options;
    Api *api = &gateway->api;
    if (!api->access.is_private && !options->api_key)
        log_warning("anyone who can reach %s may use this server; set --api-key",
                    options->published_host ? options->published_host : options->host);
    bool ok = served_open(&api->models, service, error);
    api->monitor = monitor_new(options, &api->models);
    api->responses = response_store_new(STORE_BYTES);
    relay_open(api, service->events);
    if (ok) {
        struct event *check = timer_every(service->events, CHECK_MS, on_check, gateway);
        struct event *sampling = timer_every(service->events, SAMPLE_MS, on_sampling, api);
        service_run(service);
        event_free(check);
        event_free(sampling);
        relay_stop(api);
        EACH_MODEL(model, &api->models)
            scheduler_fail_all(model->scheduler, fault_of_stop());
    }

    http_close(http); /* which tells the waiting clients why they get no reply */
    served_close(&api->models);
    offload_free(api->offload);
    response_store_free(api->responses);
    monitor_free(api->monitor);
    return ok;
}

static bool run(Service *service, Error *error) {
    const Options *options = &service->options;
    Gateway gateway = {.service = service, .api.options = options};
    HttpConfig config = {options->host, options->port, routes_screen, routes_handle, &gateway.api};
    HttpServer *http = http_listen(service->events, &config, error);
    bool ok = http && access_init(&gateway.api.access, options, http_address(http), error);
    if (ok)
        ok = serve(&gateway, http, error);
    else if (http)
        http_close(http);
    access_free(&gateway.api.access);
    return ok;
}

int main(int argc, char **argv) {
    return service_main(ROLE_GATEWAY, argc, argv, run);
}
