#include "request.h"

void request_free(Request *request) {
    buffer_free(&request->prompt);
    cuts_free(&request->cuts);
    ids_free(&request->ids);
    ids_free(&request->prompt_ends);
    ids_free(&request->stop_tokens);
    for (int i = 0; i < request->images.count + request->images.dropped; i++)
        buffer_free(&request->images.files[i].bytes);
    free(request->images.files);
    free(request->images.items);
    free(request->inputs.lengths);
    buffer_free(&request->inputs.texts);
    buffer_free(&request->inputs.instruction);
    buffer_free(&request->inputs.query);
    free(request->inputs.headers);
    ids_free(&request->inputs.ids);
    for (int i = 0; i < request->stops.count; i++)
        buffer_free(&request->stops.items[i]);
    json_object_put(request->tools);
    json_object_put(request->constraint);
    buffer_free(&request->salt);
    *request = (Request){0};
}

#define INVALID "invalid_request_error"

const FaultNames fault_names[] = {
    [FAULT_INVALID] = {400, "invalid", INVALID, "invalid_value", INVALID},
    [FAULT_UNSUPPORTED] = {400, "unsupported", INVALID, "unsupported_parameter", INVALID},
    [FAULT_CONTEXT] = {400, "context", INVALID, "context_length_exceeded", INVALID},
    [FAULT_KEY] = {401, "key", INVALID, "invalid_api_key", "authentication_error"},
    [FAULT_FORBIDDEN] = {403, "forbidden", "permission_error", "forbidden", "permission_error"},
    [FAULT_ROUTE] = {404, "route", INVALID, "unknown_url", "not_found_error"},
    [FAULT_MISSING] = {404, "missing", INVALID, "not_found", "not_found_error"},
    [FAULT_METHOD] = {405, "method", INVALID, "method_not_allowed", INVALID},
    [FAULT_TOO_LARGE] = {413, "size", INVALID, "request_too_large", "request_too_large"},
    [FAULT_ENCODING] = {415, "encoding", INVALID, "unsupported_encoding", INVALID},
    [FAULT_BUSY] = {429, "busy", "rate_limit_error", "rate_limit_exceeded", "rate_limit_error"},
    [FAULT_INTERNAL] = {500, "internal", "server_error", "internal_error", "api_error"},
    [FAULT_UNAVAILABLE] = {503, "unavailable", "server_error", "service_unavailable",
                           "overloaded_error"},
};

Fault fault_of(FaultKind kind, const char *format, ...) {
    Fault fault = {.kind = kind};
    FORMAT_INTO(fault.error.text, format);
    return fault;
}

Fault fault_of_stop(void) {
    return fault_of(FAULT_UNAVAILABLE, "The gateway service stopped during this request.");
}
