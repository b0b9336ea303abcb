/* The routes that list, give or delete what the server has: its models and its stored responses. */
#include <math.h>
#include <microhttpd.h>
#include <stdio.h>

#include "routes.h"

/* Models */

static void write_model(const Api *api, const ServedModel *model, bool for_anthropic, Buffer *out) {
    double context = model->peers.model.context ?: NAN; /* not known until it has loaded */
    time_t started = (time_t)api->monitor->started;
    if (!for_anthropic) {
        json_printf(out,
                    "{'id':'%s','object':'model','created':%ld,'owned_by':'coppice',"
                    "'max_model_len':%g,'context_length':%g,'task':'%s'}",
                    model->name, (long)started, context, context, served_task(model));
        return;
    }
    char date[32];
    strftime(date, sizeof date, "%FT%TZ", gmtime_r(&started, &(struct tm){0}));
    json_printf(out,
                "{'type':'model','id':'%s','display_name':'%s','created_at':'%s',"
                "'lifecycle':'active','max_input_tokens':%g,'max_tokens':%g}",
                model->name, model->name, date, context, context);
}

static bool find_model(const Api *api, const char *name, const char *field, int *index,
                       Fault *fault) {
    *fault = (Fault){.kind = FAULT_MISSING, .code = "model_not_found"};
    snprintf(fault->field, sizeof fault->field, "%s", field);
    return options_require_model(api->options, name, index, &fault->error);
}

/* Narrows the models from `first` up to `end` to the page that Anthropic's arguments ask for. */
static bool find_page(const Api *api, const Exchange *exchange, int *first, int *end,
                      bool *has_more, Fault *fault) {
    AUTO_FREE char *after = exchange_argument(exchange, "after_id");
    AUTO_FREE char *before = exchange_argument(exchange, "before_id");
    AUTO_FREE char *limit = exchange_argument(exchange, "limit");
    if ((after && !find_model(api, after, "after_id", first, fault)) ||
        (before && !find_model(api, before, "before_id", end, fault)))
        return false;
    *first += after != NULL;
    char *rest = NULL;
    long most = limit ? strtol(limit, &rest, 10) : MAX_MODELS;
    if (most < 1 || most > 1000 || (rest && *rest))
        return fault_set(fault, FAULT_INVALID, "'limit' must be an integer from 1 to 1000.");
    *has_more = *end - *first > most;
    if (*has_more && before)
        *first = *end - (int)most;
    else if (*has_more)
        *end = *first + (int)most;
    return true;
}

void serve_models(const Api *api, Exchange *exchange) {
    const ServedModel *all = api->models.all;
    bool for_anthropic = routes_dialect(exchange) == &anthropic_dialect;
    bool has_any = false, has_more = false;
    int first = 0, end = api->models.count;
    Fault fault;
    EACH_MODEL(model, &api->models)
        has_any |= peers_is_ready(&model->peers, false, &fault);
    if (!has_any || (for_anthropic && !find_page(api, exchange, &first, &end, &has_more, &fault))) {
        routes_refuse(api, exchange, &fault);
        return;
    }
    Buffer json = {0};
    if (for_anthropic)
        json_printf(&json, "{'has_more':%s,'first_id':'%s','last_id':'%s','data':[",
                    has_more ? "true" : "false", first < end ? all[first].name : NULL,
                    first < end ? all[end - 1].name : NULL);
    else
        json_printf(&json, "{'object':'list','data':[");
    for (int i = first; i < end; i++) {
        write_model(api, &all[i], for_anthropic, &json);
        json_printf(&json, ",");
    }
    json_printf(&json, "]}");
    exchange_send_json(exchange, 200, &json);
}

/* A name's own slashes may be escaped or not. */
void serve_model(const Api *api, Exchange *exchange) {
    AUTO_FREE char *name = xstrdup(strstr(exchange->path, "/models/") + strlen("/models/"));
    size_t length = MHD_http_unescape(name);
    while (length && name[length - 1] == '/' && !served_find(&api->models, (Span){name, length}))
        name[--length] = '\0';
    int index;
    Fault fault;
    if (!find_model(api, name, "model", &index, &fault) ||
        !served_is_ready(&api->models.all[index], false, &fault)) {
        routes_refuse(api, exchange, &fault);
        return;
    }
    Buffer json = {0};
    write_model(api, &api->models.all[index], routes_dialect(exchange) == &anthropic_dialect,
                &json);
    exchange_send_json(exchange, 200, &json);
}

/* Stored responses */

static Span response_id_of(const Exchange *exchange) {
    const char *id = strstr(exchange->path, "resp_");
    return (Span){id, strcspn(id, "/")};
}

static void refuse_response(const Api *api, Exchange *exchange) {
    Fault fault = fault_of(FAULT_MISSING, "The response is not found: " NOT_STORED ".");
    routes_refuse(api, exchange, &fault);
}

void serve_response(const Api *api, Exchange *exchange) {
    AUTO_FREE char *stream = exchange_argument(exchange, "stream");
    Buffer json = {0};
    if (stream && strcasecmp(stream, "false") != 0) {
        Fault fault =
            fault_of(FAULT_UNSUPPORTED, "A stored response can't be streamed; leave 'stream' out.");
        routes_refuse(api, exchange, &fault);
    } else if (response_store_write_body(routes_store(api, exchange), response_id_of(exchange),
                                         &json)) {
        exchange_add_header(exchange, "Cache-Control", "no-store");
        exchange_send_json(exchange, 200, &json);
    } else {
        refuse_response(api, exchange);
    }
}

void delete_response(const Api *api, Exchange *exchange) {
    Span id = response_id_of(exchange);
    if (!response_store_delete(routes_store(api, exchange), id)) {
        refuse_response(api, exchange);
        return;
    }
    Buffer json = {0};
    json_printf(&json, "{'id':'%.*s','object':'response','deleted':true}", BYTES_OF(id));
    exchange_send_json(exchange, 200, &json);
}
