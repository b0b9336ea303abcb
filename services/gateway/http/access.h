/* Who may call: by the name that a request gives this server, the web page that it comes from, and
 * its key. No I/O.
 *
 * A page of any site can send a POST here, and its browser then names the site in Origin. The site
 * can also point its own name at this machine ("DNS rebinding"). The browser then takes the server
 * for part of the site, and only Host gives it away. */
#pragma once

#include "../api/request.h"
#include "base/options.h"

/* Our status page sends this header. A page of another origin could only after a preflight. */
#define OWN_PAGE_HEADER "X-Coppice-Page"

typedef struct {
    const char *key;
    Buffer origins, hosts; /* in one spelling each, and each with its NUL */
    bool is_private;       /* only this machine can connect */
    bool checks_host;
} Access;

/* The server listens at `address`, unless the options say where a container publishes the port.
 * False if an option has an entry that could never match. It must be freed in any case. */
bool access_init(Access *access, const Options *options, const char *address, Error *error);
void access_free(Access *access);

/* A request's headers. `data` is NULL for one that is absent. */
typedef struct {
    Span host, origin, fetch_site, authorization, api_key;
    bool is_forwarded; /* a proxy says that it has passed the request on */
    bool has_own_page_header;
} Caller;

/* Whether --cors-origins lets that page read responses. */
bool access_lists_origin(const Access *access, Span origin);

/* The key that the caller gives, right or wrong. Empty if there is none. */
Span access_key_of(const Caller *caller);

bool access_check_site(const Access *access, const Caller *caller, Fault *fault);
bool access_check_key(const Access *access, const Caller *caller, Fault *fault);
