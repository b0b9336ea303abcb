#include "routes.h"

#include <stdio.h>

#include "base/random.h"

/* The status page: one document, made of the files in ../page. It holds nothing about the server,
 * and asks /status for that, with the key if there is one. */

/* The text of files, ended by a NUL. scripts/make/objects.mk has the dependencies. */
#define PAGE_FILE(file) ".incbin \"services/gateway/page/" file "\"\n"
#define EMBED(name, files)                                                                         \
    __asm__(".pushsection .rodata\n.globl " #name "\n" #name ":\n" files ".byte 0\n.popsection");  \
    extern const char name[] __attribute__((visibility("hidden")))

EMBED(page_html, PAGE_FILE("page.html"));
EMBED(page_style, PAGE_FILE("page.css"));
EMBED(page_script, PAGE_FILE("text.js") PAGE_FILE("plots.js") PAGE_FILE("tables.js")
                       PAGE_FILE("prompt.js") PAGE_FILE("page.js"));

/* Only our style and script run, they reach only this server, and no text can become markup. */
#define POLICY                                                                                     \
    "default-src 'none'; script-src 'nonce-%s'; style-src 'nonce-%s'; connect-src 'self'; "        \
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "                 \
    "require-trusted-types-for 'script'; trusted-types 'none'"

static void write_document(const char *nonce, Buffer *out) {
    const char *const fillings[] = {nonce, page_style, nonce, page_script}; /* of each {{mark}} */
    const char *rest = page_html;
    for (size_t i = 0; i < COUNT_OF(fillings); i++) {
        const char *mark = strstr(rest, "{{");
        buffer_printf(out, "%.*s%s", (int)(mark - rest), rest, fillings[i]);
        rest = strstr(mark, "}}") + strlen("}}");
    }
    buffer_add_text(out, rest);
}

static void send_page(Exchange *exchange, int status) {
    char nonce[33];
    snprintf(nonce, sizeof nonce, "%016" PRIx64 "%016" PRIx64, random_entropy(), random_entropy());
    AUTO_FREE char *policy = xasprintf(POLICY, nonce, nonce);
    exchange_add_header(exchange, "Content-Security-Policy", policy);
    exchange_add_header(exchange, "Cache-Control", "no-store");
    Buffer document = {0};
    write_document(nonce, &document);
    exchange_send(exchange, status, "text/html; charset=utf-8", &document);
}

/* Routes that the gateway answers alone */

static Caller caller_of(const Exchange *exchange) {
    return (Caller){.host = exchange_header(exchange, "Host"),
                    .origin = exchange_header(exchange, "Origin"),
                    .fetch_site = exchange_header(exchange, "Sec-Fetch-Site"),
                    .authorization = exchange_header(exchange, "Authorization"),
                    .api_key = exchange_header(exchange, "x-api-key"),
                    .is_forwarded = exchange_header(exchange, "X-Forwarded-For").data ||
                                    exchange_header(exchange, "Forwarded").data,
                    .has_own_page_header = exchange_header(exchange, OWN_PAGE_HEADER).data};
}

StoreView routes_store(const Api *api, const Exchange *exchange) {
    Caller caller = caller_of(exchange);
    return response_store_view(api->responses, access_key_of(&caller));
}

/* Leaves *index as it is without ?model=. False once the request has been refused. */
static bool find_asked_model(const Api *api, Exchange *exchange, int *index) {
    AUTO_FREE char *name = exchange_argument(exchange, "model");
    Caller caller = caller_of(exchange);
    Fault fault = {.kind = FAULT_INVALID, "model"};
    if (!name || (access_check_key(&api->access, &caller, &fault) &&
                  options_require_model(api->options, name, index, &fault.error)))
        return true;
    routes_refuse(api, exchange, &fault);
    return false;
}

/* A model's name may be a path, which is not for those who lack the key. */
static void serve_health(const Api *api, Exchange *exchange) {
    int index = WHOLE_SERVER;
    if (!find_asked_model(api, exchange, &index))
        return;
    Buffer json = {0};
    Caller caller = caller_of(exchange);
    bool names_models = access_check_key(&api->access, &caller, &(Fault){0});
    Health health = monitor_write_health(api->monitor, index, names_models, &json);
    exchange_send_json(exchange, health == HEALTH_UNAVAILABLE ? 503 : 200, &json);
}

static void serve_status(const Api *api, Exchange *exchange) {
    int index = 0;
    if (!find_asked_model(api, exchange, &index))
        return;
    Buffer json = {0};
    monitor_write_status(api->monitor, index, &json);
    exchange_add_header(exchange, "Cache-Control", "no-store");
    exchange_send_json(exchange, 200, &json);
}

static void serve_metrics(const Api *api, Exchange *exchange) {
    Buffer text = {0};
    monitor_write_metrics(api->monitor, &text);
    exchange_send(exchange, 200, "text/plain; version=0.0.4; charset=utf-8", &text);
}

static void serve_page(const Api *api, Exchange *exchange) {
    (void)api;
    send_page(exchange, 200);
}

/* A browser can't send a key for the address that is typed in. So that refusal's body is the page,
 * which asks for the key. */
static bool refuse_with_page(const Route *route, Exchange *exchange, const Fault *fault) {
    const char *accepted = exchange_header(exchange, "Accept").data;
    if (fault->kind != FAULT_KEY || !route || route->serve != serve_page || !accepted ||
        !strstr(accepted, "text/html"))
        return false;
    exchange_add_header(exchange, "WWW-Authenticate", "Bearer");
    send_page(exchange, 401);
    return true;
}

/* Dispatch */

static const Route routes[] = {
    {"POST", "/v1/chat/completions", &openai_dialect, .read = openai_read_chat, GENERATORS},
    {"POST", "/v1/completions", &openai_dialect, .read = openai_read_completion, GENERATORS},
    {"POST", "/v1/responses", &responses_dialect, .read = responses_read, GENERATORS},
    {"POST", "/v1/responses/input_tokens", &responses_dialect, .read = responses_read_count,
     GENERATORS},
    {"GET", "/v1/responses/resp_*", &responses_dialect, .serve = serve_response},
    {"DELETE", "/v1/responses/resp_*", &responses_dialect, .serve = delete_response},
    {"POST", "/v1/messages", &anthropic_dialect, .read = anthropic_read_message, GENERATORS},
    {"POST", "/v1/messages/count_tokens", &anthropic_dialect, .read = anthropic_read_count,
     GENERATORS},
    {"POST", "/v1/embeddings", &pooling_dialect, .read = embeddings_read, EMBEDDERS},
    {"POST", "/v1/rerank", &pooling_dialect, .read = rerank_read, RERANKERS},
    {"POST", "/v2/rerank", &pooling_dialect, .read = rerank_read, RERANKERS},
    {"POST", "/rerank", &pooling_dialect, .read = rerank_read, RERANKERS},
    {"POST", "/tokenize", &openai_dialect, .read = openai_read_tokenize, ALL_MODELS},
    {"POST", "/detokenize", &openai_dialect, .read = openai_read_detokenize, ALL_MODELS},
    {"GET", "/v1/models", &openai_dialect, .serve = serve_models},
    {"GET", "/v1/models/**", &openai_dialect, .serve = serve_model},
    {"GET", "/health", &openai_dialect, .serve = serve_health, .needs_no_key = true},
    {"GET", "/metrics", &openai_dialect, .serve = serve_metrics},
    {"GET", "/status", &openai_dialect, .serve = serve_status},
    {"GET", "/", &openai_dialect, .serve = serve_page},
};

/* Without what a base URL adds by mistake: doubled and last slashes, and a second /v1. */
static Buffer tidy(const char *path) {
    Buffer out = {0};
    while (*(path += strspn(path, "/"))) {
        Span segment = {path, strcspn(path, "/")};
        path += segment.length;
        if (!span_equals(segment, "v1") || !span_equals(span_of(&out), "/v1"))
            buffer_printf(&out, "/%.*s", BYTES_OF(segment));
    }
    return out;
}

static bool matches(const char *pattern, const char *path) {
    size_t fixed = strcspn(pattern, "*");
    if (!pattern[fixed])
        return strcmp(pattern, path) == 0;
    return strncmp(pattern, path, fixed) == 0 && (pattern[fixed + 1] || !strchr(path + fixed, '/'));
}

/* The one for its method, or else any at its path. A path is tidied only if it was sent under /v1/,
 * so that a proxy in front has judged it as one of the API's. */
static const Route *route_of(const Exchange *exchange) {
    AUTO(buffer_free) Buffer tidied = tidy(exchange->path);
    bool is_api = span_starts_with(span_of_text(exchange->path), "/v1/");
    const Route *found = NULL;
    for (const Route *route = routes; route < routes + COUNT_OF(routes); route++)
        if (matches(route->path, is_api ? tidied.data : exchange->path) &&
            (!found || strcmp(route->method, exchange->method) == 0))
            found = route;
    return found;
}

/* For a path that has none: the first whose own ends alike, apart from /v1. */
static const Route *route_meant_by(const char *path) {
    AUTO(buffer_free) Buffer tidied = tidy(path);
    for (const Route *route = routes; route < routes + COUNT_OF(routes); route++) {
        size_t skipped = span_starts_with(span_of_text(route->path), "/v1/") ? strlen("/v1") : 0;
        if (span_ends_with(span_of(&tidied), route->path + skipped))
            return route;
    }
    return NULL;
}

const Dialect *routes_dialect(const Exchange *exchange) {
    const Route *route = route_of(exchange);
    if (route && route->read)
        return route->dialect;
    bool is_anthropic = exchange_header(exchange, "anthropic-version").data ||
                        (!route && strstr(exchange->path, "/messages"));
    return is_anthropic ? &anthropic_dialect : &openai_dialect;
}

static bool is_in_a_route(Span segment) {
    for (const Route *route = routes; route < routes + COUNT_OF(routes); route++)
        for (const char *at = route->path; *at; at = strchrnul(at + 1, '/'))
            if (spans_equal((Span){at + 1, strcspn(at + 1, "/")}, segment))
                return true;
    return false;
}

/* For the log. A wrong base URL shows, but no word of the client's own, which may be a key. */
static void describe_path(const char *path, char *out, size_t room) {
    for (size_t used = 0; *path && used < room;) {
        path += *path == '/';
        Span segment = {path, strcspn(path, "/")};
        path += segment.length;
        if (!is_in_a_route(segment))
            segment = span_of_text("*");
        used +=
            (size_t)snprintf(out + used, room - used, "/%.*s", (int)segment.length, segment.data);
    }
}

void routes_refuse(const Api *api, Exchange *exchange, const Fault *fault) {
    api->monitor->faults[fault->kind]++;
    exchange->fault = fault_names[fault->kind].label;
    if (!refuse_with_page(route_of(exchange), exchange, fault))
        relay_send_fault(exchange, routes_dialect(exchange), fault);
}

/* Lets a listed origin's page read the response, a refusal too. False for any other caller. */
static bool add_cors_headers(const Api *api, const Caller *caller, Exchange *exchange) {
    if (api->options->cors_origins)
        exchange_add_header(exchange, "Vary", "Origin");
    if (!access_lists_origin(&api->access, caller->origin))
        return false;
    exchange_add_header(exchange, "Access-Control-Allow-Origin", caller->origin.data);
    exchange_add_header(exchange, "Access-Control-Expose-Headers",
                        "Retry-After, X-Request-Id, Request-Id");
    return true;
}

static void answer_preflight(Exchange *exchange) {
    const char *asked = exchange_header(exchange, "Access-Control-Request-Headers").data;
    if (asked)
        exchange_add_header(exchange, "Access-Control-Allow-Headers", asked);
    exchange_add_header(exchange, "Access-Control-Allow-Methods", "GET, POST, DELETE");
    exchange_add_header(exchange, "Access-Control-Max-Age", "600");
    exchange_send(exchange, 204, NULL, &(Buffer){0});
}

static bool check_body(const Exchange *exchange, Fault *fault) {
    if (exchange->body_status == BODY_TOO_LARGE ||
        exchange->declared_bytes > exchange->most_body_bytes)
        return fault_set(fault, FAULT_TOO_LARGE, "The body is larger than %zu MiB.",
                         exchange->most_body_bytes >> 20);
    return exchange->body_status == BODY_OK ||
           fault_set(fault, FAULT_BUSY,
                     "Too many bodies are arriving at once, and this one was among the largest and "
                     "slowest. Try again shortly.");
}

static bool check_encoding(const Exchange *exchange, Fault *fault) {
    static const char *const plain[][2] = {{"Content-Encoding", "identity"},
                                           {"Transfer-Encoding", "chunked"}};
    for (size_t i = 0; i < COUNT_OF(plain); i++) {
        Span sent = exchange_header(exchange, plain[i][0]);
        if (sent.length && (sent.length != strlen(plain[i][1]) ||
                            strncasecmp(sent.data, plain[i][1], sent.length) != 0))
            return fault_set(fault, FAULT_ENCODING,
                             "The body has the %s '%.40s'; send it uncompressed.", plain[i][0],
                             sent.data);
    }
    return true;
}

static Fault fault_of_path(const char *path) {
    const Route *meant = route_meant_by(path);
    if (!meant)
        return fault_of(FAULT_ROUTE, "There is no route %.200s.", path);
    return fault_of(FAULT_ROUTE,
                    "There is no route %.200s. Did you mean %s? The base URL is "
                    "http://HOST:PORT/v1 for OpenAI's clients, and http://HOST:PORT for others.",
                    path, meant->path);
}

static bool admit(const Api *api, const Route *route, const Caller *caller, Exchange *exchange,
                  Fault *fault) {
    if (!check_body(exchange, fault) ||
        !((route && route->needs_no_key) || access_check_key(&api->access, caller, fault)))
        return false;
    if (!route) {
        *fault = fault_of_path(exchange->path);
        return false;
    }
    if (strcmp(route->method, exchange->method) == 0)
        return !route->read || check_encoding(exchange, fault);
    AUTO(buffer_free) Buffer methods = {0};
    for (const Route *other = routes; other < routes + COUNT_OF(routes); other++)
        if (strcmp(other->path, route->path) == 0)
            buffer_printf(&methods, "%s%s", methods.length ? ", " : "", other->method);
    exchange_add_header(exchange, "Allow", buffer_text(&methods));
    return fault_set(fault, FAULT_METHOD, "%.200s takes only %s.", exchange->path,
                     buffer_text(&methods));
}

void routes_screen(void *context, Exchange *exchange) {
    const Api *api = context;
    const Route *route = route_of(exchange);
    describe_path(exchange->path, exchange->route, sizeof exchange->route);
    if (routes_dialect(exchange) == &anthropic_dialect) /* where its clients look */
        exchange_add_header(exchange, "Request-Id", exchange->id.text);
    EACH_MODEL(model, &api->models)
        if (route && route->models & GENERATORS && model->peers.model.image_processor.size)
            exchange->most_body_bytes = MAX_BODY_BYTES_WITH_IMAGES;
    Caller caller = caller_of(exchange);
    /* A preflight carries no key. */
    bool is_preflight =
        add_cors_headers(api, &caller, exchange) && strcmp(exchange->method, "OPTIONS") == 0;
    Fault fault;
    if (!access_check_site(&api->access, &caller, &fault) ||
        !(is_preflight || admit(api, route, &caller, exchange, &fault)))
        routes_refuse(api, exchange, &fault);
    else if (is_preflight)
        answer_preflight(exchange);
    else if (route->read)
        exchange_keep_body(exchange);
}

void routes_handle(void *context, Exchange *exchange) {
    Api *api = context;
    const Route *route = route_of(exchange);
    REQUIRE(route);
    Fault fault;
    if (!check_body(exchange, &fault))
        routes_refuse(api, exchange, &fault);
    else if (route->read)
        relay_submit(api, exchange, route);
    else
        route->serve(api, exchange);
}
