#include "access.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <event2/http.h>
#include <stdio.h>

enum { MAX_SHOWN_BYTES = 120, MAX_URL_BYTES = 512 };

/* Origins and host names, in one spelling each */

typedef struct {
    char scheme[MAX_URL_BYTES], host[MAX_URL_BYTES]; /* lower case; IPv6 has no brackets */
    int port;                                        /* -1 if none is given */
} Site;

/* SCHEME://HOST[:PORT][/], where `scheme` stands in for a missing one unless it is NULL. */
static bool parse_site(Span text, const char *scheme, Site *site) {
    Buffer url = {0};
    if (scheme && !memmem(text.data, text.length, "://", 3))
        buffer_printf(&url, "%s://", scheme);
    text_add(&url, text);
    for (char *byte = url.data; *byte; byte++)
        *byte = (char)tolower((unsigned char)*byte);
    struct evhttp_uri *uri = url.length < MAX_URL_BYTES ? evhttp_uri_parse(url.data) : NULL;
    buffer_free(&url);
    if (!uri)
        return false;
    const char *host = evhttp_uri_get_host(uri), *path = evhttp_uri_get_path(uri);
    bool ok = evhttp_uri_get_scheme(uri) && host && !evhttp_uri_get_userinfo(uri) &&
              (!*path || strcmp(path, "/") == 0) && !evhttp_uri_get_query(uri) &&
              !evhttp_uri_get_fragment(uri) && evhttp_uri_get_port(uri) != 0;
    if (ok) {
        snprintf(site->scheme, sizeof site->scheme, "%s", evhttp_uri_get_scheme(uri));
        host += *host == '[';
        snprintf(site->host, sizeof site->host, "%.*s", (int)strcspn(host, "]"), host);
        site->port = evhttp_uri_get_port(uri);
        struct in6_addr address;
        if (inet_pton(AF_INET6, site->host, &address) == 1)
            inet_ntop(AF_INET6, &address, site->host, sizeof site->host);
    }
    evhttp_uri_free(uri);
    return ok;
}

static int port_of(const Site *site) {
    if (site->port >= 0)
        return site->port;
    return strcmp(site->scheme, "http") == 0 ? 80 : strcmp(site->scheme, "https") == 0 ? 443 : -1;
}

/* Appends an origin, or nothing if the text is none. */
static bool add_origin(Buffer *out, Span text) {
    Site site;
    if (span_equals(text, "null")) /* of a file, or a sandboxed frame */
        text_add(out, text);
    else if (parse_site(text, NULL, &site) && !strpbrk(site.host, "*;'%") &&
             (*site.host || port_of(&site) < 0))
        buffer_printf(out, "%s %s %d", site.scheme, site.host, port_of(&site));
    else
        return false;
    return true;
}

/* The name alone, without the dot that may end it. */
static bool parse_host(Span text, Site *site) {
    if (!parse_site(text, "http", site))
        return false;
    size_t length = strlen(site->host);
    if (length && site->host[length - 1] == '.')
        site->host[length - 1] = '\0';
    return *site->host;
}

/* Appends a name, or a domain with its leading dot. */
static bool add_host(Buffer *out, Span text) {
    Site site;
    if (!parse_host(text, &site))
        return false;
    const char *name = site.host + (strncmp(site.host, "*.", 2) == 0);
    if (strpbrk(name, "*;'%"))
        return false;
    buffer_add_text(out, name);
    return true;
}

/* Options */

static int shown(Span text) {
    return (int)MIN(text.length, MAX_SHOWN_BYTES);
}

/* Gives the first entry that `add` refuses, or else an empty one. */
static Span read_list(const char *text, bool (*add)(Buffer *, Span), Buffer *list) {
    static const char separators[] = ", \t\r\n";
    while (text && *(text += strspn(text, separators))) {
        Span entry = {text, strcspn(text, separators)};
        if (span_equals(entry, "*"))
            text_add(list, entry);
        else if (!add(list, entry))
            return entry;
        buffer_add_byte(list, '\0');
        text += entry.length;
    }
    return (Span){0};
}

static bool is_address(const char *host) {
    struct in6_addr address;
    return inet_pton(AF_INET, host, &address) == 1 || inet_pton(AF_INET6, host, &address) == 1;
}

bool access_init(Access *access, const Options *options, const char *address, Error *error) {
    *access = (Access){.key = options->api_key};
    Span bad = read_list(options->cors_origins, add_origin, &access->origins);
    if (bad.length)
        return error_set(
            error,
            "--cors-origins: '%.*s' is no origin. Give the scheme, the host and any "
            "port, as in http://localhost:3000, with no path or wildcard; or * for any",
            shown(bad), bad.data);
    bad = read_list(options->allowed_hosts, add_host, &access->hosts);
    if (bad.length)
        return error_set(error,
                         "--allowed-hosts: '%.*s' is no host name. Give one such as "
                         "llm.example.com, or .example.com for a whole domain, or * for any",
                         shown(bad), bad.data);
    const char *published = options->published_host;
    Site site;
    if (published) {
        address = parse_host(span_of_text(published), &site) ? site.host : published;
        if (!is_address(address) && strcmp(address, "localhost") != 0)
            return error_set(error, "--published-host: '%s' is no IP address", published);
    }
    struct in6_addr v6;
    access->is_private = inet_pton(AF_INET6, address, &v6) == 1
                             ? IN6_IS_ADDR_LOOPBACK(&v6)
                             : !strncmp(address, "127.", 4) || !strcmp(address, "localhost");
    access->checks_host = access->is_private || access->hosts.length;
    if (add_host(&access->hosts, span_of_text(options->host)))
        buffer_add_byte(&access->hosts, '\0');
    return true;
}

void access_free(Access *access) {
    buffer_free(&access->origins);
    buffer_free(&access->hosts);
}

/* Sites */

/* `pattern` is *, a whole text, or a domain with its leading dot. */
static bool matches(const char *pattern, const char *text) {
    if (*pattern != '.')
        return strcmp(pattern, "*") == 0 || strcmp(pattern, text) == 0;
    return strcmp(pattern + 1, text) == 0 ||
           (strlen(text) > strlen(pattern) && span_ends_with(span_of_text(text), pattern));
}

static bool is_listed(const Buffer *list, const char *text) {
    for (size_t at = 0; at < list->length; at += strlen(list->data + at) + 1)
        if (matches(list->data + at, text))
            return true;
    return false;
}

/* No site can point these here: an address, and names that the public DNS does not give out. */
static bool is_local(const char *host) {
    static const char *const domains[] = {".localhost", ".localdomain", ".local",
                                          ".lan",       ".internal",    ".home.arpa"};
    for (size_t i = 0; i < COUNT_OF(domains); i++)
        if (matches(domains[i], host))
            return true;
    return !strchr(host, '.') || is_address(host);
}

/* Every browser sends a Host, so a request without one is no page's. */
static bool knows_host(const Access *access, Span host) {
    Site site;
    return !host.length || (parse_host(host, &site) &&
                            (is_local(site.host) || is_listed(&access->hosts, site.host)));
}

bool access_lists_origin(const Access *access, Span origin) {
    if (!origin.length)
        return false;
    AUTO(buffer_free) Buffer form = {0};
    add_origin(&form, origin);
    return is_listed(&access->origins, buffer_text(&form));
}

/* As far as the browser knows. A proxy may have changed Host, so the page's own header counts. */
static bool is_same_origin(const Caller *caller) {
    Site page, server;
    return caller->has_own_page_header ||
           (caller->host.length && parse_site(caller->origin, NULL, &page) &&
            parse_site(caller->host, page.scheme, &server) && strcmp(page.host, server.host) == 0 &&
            port_of(&page) == port_of(&server));
}

static bool refuse_host(Span host, Fault *fault) {
    return fault_set(fault, FAULT_FORBIDDEN,
                     "This server does not answer to the name '%.*s'. Call it by its address, or "
                     "start it with that name in --allowed-hosts.",
                     shown(host), host.data);
}

bool access_check_site(const Access *access, const Caller *caller, Fault *fault) {
    bool is_known = knows_host(access, caller->host);
    /* A page can forge a proxy's header, but it then meets the key. */
    if (access->checks_host && !is_known && !(access->key && caller->is_forwarded))
        return refuse_host(caller->host, fault);
    /* Browsers send Sec-Fetch-Site only to HTTPS and to localhost, which can't be rebound. */
    if (!caller->origin.data || access_lists_origin(access, caller->origin) ||
        span_equals(caller->fetch_site, "same-origin"))
        return true;
    if (is_same_origin(caller))
        return is_known || access->key || refuse_host(caller->host, fault);
    return fault_set(fault, FAULT_FORBIDDEN,
                     "Web pages from '%.*s' may not call this server. To allow them, start it with "
                     "that origin in --cors-origins.",
                     shown(caller->origin), caller->origin.data);
}

/* The key */

/* Takes the same time wherever a guess goes wrong. */
static bool is_key(Span given, const char *key) {
    size_t length = strlen(key), difference = given.length ^ length;
    for (size_t i = 0; i < given.length; i++)
        difference |= (unsigned char)(given.data[i] ^ key[i % length]);
    return !difference;
}

static Span bearer_of(const Caller *caller) {
    static const char scheme[] = "Bearer ";
    size_t skip = strlen(scheme);
    Span header = caller->authorization;
    bool is_bearer = header.length > skip && strncasecmp(header.data, scheme, skip) == 0;
    return is_bearer ? (Span){header.data + skip, header.length - skip} : (Span){0};
}

Span access_key_of(const Caller *caller) {
    return bearer_of(caller).data ? bearer_of(caller)
           : caller->api_key.data ? caller->api_key
                                  : caller->authorization;
}

bool access_check_key(const Access *access, const Caller *caller, Fault *fault) {
    if (!access->key || is_key(caller->api_key, access->key) ||
        is_key(bearer_of(caller), access->key))
        return true;
    return fault_set(fault, FAULT_KEY,
                     "The API key is missing or wrong. Send 'Authorization: Bearer KEY' or "
                     "'x-api-key: KEY'.");
}
