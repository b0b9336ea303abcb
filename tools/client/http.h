/* A blocking HTTP client over libcurl. It keeps connections open between requests. */
#pragma once

#include <signal.h>

#include "base/buffer.h"

typedef struct Http Http;

/* Takes the next bytes of a successful (2xx) response. False ends the transfer. */
typedef bool HttpSink(void *context, long status, const char *data, size_t bytes, Error *error);

typedef struct {
    const char *url;
    const char *bearer;  /* optional; never follows a redirect to another host, port or scheme */
    const char *header;  /* optional: one more, as "Name: value" */
    const char *json;    /* makes the request a POST */
    uint64_t range_from; /* asks for the body from this byte on */
    long timeout_ms;     /* for the whole exchange; 0 for none */
    long stall_seconds;  /* gives up after this long without a byte; 0 for never */
    bool direct;         /* ignores the proxy variables, as a request to this machine always does */
    HttpSink *sink;      /* optional */
    void *context;
    const volatile sig_atomic_t *cancel; /* optional; ends the transfer once it is set */
} HttpRequest;

/* Valid until the next request. */
typedef struct {
    long status;
    const Buffer *body; /* what no sink took */
} HttpResponse;

Http *http_new(void);
void http_free(Http *http);

/* True when a whole response arrived, whatever its status. */
bool http_send(Http *http, const HttpRequest *request, HttpResponse *response, Error *error);

/* A header of the last response, or NULL. Valid until the next call. */
const char *http_header(Http *http, const char *name);
