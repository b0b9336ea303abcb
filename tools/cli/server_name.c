#include "server_name.h"

#include <curl/curl.h>
#include <errno.h>
#include <unistd.h>

#include "base/arguments.h"
#include "base/memory.h"
#include "run_dir.h"

static const char default_url[] = "http://127.0.0.1:8080";

static char *complete_url(const char *typed) {
    bool is_port = typed[strspn(typed, ":0123456789")] == '\0';
    return is_port ? xasprintf("http://127.0.0.1:%s", typed + (*typed == ':'))
                   : xasprintf("%s%s", strstr(typed, "://") ? "" : "http://", typed);
}

/* HOST:PORT, with one spelling for the loopback addresses. Empty for what is no URL. */
static char *authority_of(const char *url) {
    CURLU *parsed = curl_url();
    char *host = NULL, *port = NULL;
    bool ok = curl_url_set(parsed, CURLUPART_URL, url, 0) == CURLUE_OK &&
              curl_url_get(parsed, CURLUPART_HOST, &host, 0) == CURLUE_OK &&
              curl_url_get(parsed, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) == CURLUE_OK;
    bool is_local = ok && (!strcasecmp(host, "localhost") || !strcmp(host, "0.0.0.0"));
    char *authority = ok ? xasprintf("%s:%s", is_local ? "127.0.0.1" : host, port) : xstrdup("");
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parsed);
    return authority;
}

/* Of `paths`, or NULL. */
static const char *folder_at(const Buffer *paths, const char *url) {
    AUTO_FREE char *wanted = authority_of(url);
    FOR_EACH_NAME(path, paths) {
        AUTO_FREE char *own = run_dir_url(path), *authority = authority_of(own ?: "");
        if (*wanted && strcasecmp(authority, wanted) == 0)
            return path;
    }
    return NULL;
}

static char *describe(const Buffer *paths, int *count) {
    Buffer text = {0};
    *count = 0;
    FOR_EACH_NAME(path, paths) {
        AUTO_FREE char *url = run_dir_url(path);
        buffer_printf(&text, "%s%s (%s)", (*count)++ ? ", " : "", path, url ?: "no URL");
    }
    return text.data;
}

static char *only_folder(const Buffer *paths, Error *error) {
    int count;
    AUTO_FREE char *all = describe(paths, &count);
    if (count == 0)
        error_format(error, "you have no server running; if one was started service by service or "
                            "under another TMPDIR, give its --run-dir");
    else if (count > 1)
        error_format(
            error, "you have several servers running; choose one with --url or --run-dir: %s", all);
    return count == 1 ? xstrdup(paths->data) : NULL;
}

static bool check_flags(const char *url, const char *run_dir, Error *error) {
    if (url && !*url)
        return error_set(error, "--url: expected URL");
    return !url || !run_dir || error_set(error, "give --url or --run-dir, not both");
}

char *server_find_run_dir(const char *url, const char *run_dir, Error *error) {
    if (!check_flags(url, run_dir, error))
        return NULL;
    const char *named = url ? NULL : run_dir_named(run_dir);
    if (named && run_dir_has_services(named))
        return xstrdup(named);
    if (named) {
        error_format(error, "no server is running in %s%s", named,
                     access(named, R_OK | X_OK) && errno == EACCES ? " that you may reach" : "");
        return NULL;
    }
    AUTO(buffer_free) Buffer paths = run_dir_list();
    if (!url)
        return only_folder(&paths, error);
    AUTO_FREE char *whole = complete_url(url);
    const char *path = folder_at(&paths, whole);
    if (!path)
        error_format(error,
                     "no `coppice serve` of yours is at %s; this command works on the server's own "
                     "machine, and for any other server there needs its --run-dir",
                     whole);
    return path ? xstrdup(path) : NULL;
}

char *server_find_url(const char *url, const char *run_dir, Error *error) {
    if (!check_flags(url, run_dir, error))
        return NULL;
    if (url)
        return complete_url(url);
    if (!run_dir && run_dir_named(NULL))
        return run_dir_url(run_dir_named(NULL)) ?: xstrdup(default_url);
    if (!run_dir) {
        AUTO(buffer_free) Buffer paths = run_dir_list();
        if (!paths.length || folder_at(&paths, default_url))
            return xstrdup(default_url);
    }
    AUTO_FREE char *path = server_find_run_dir(NULL, run_dir, error);
    char *found = path ? run_dir_url(path) : NULL;
    if (path && !found)
        error_format(error, "no `coppice serve` runs the services in %s; give their --url", path);
    return found;
}
