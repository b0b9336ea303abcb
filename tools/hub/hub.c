#include "hub.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <openssl/evp.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../cli/terminal.h"
#include "base/arguments.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/gguf_name.h"

enum { STALL_SECONDS = 60, MAX_PAGES = 100 };

/* As in huggingface_hub, which has no limit on a wait that the hub asks for. */
enum { MAX_RETRIES = 5, MAX_PAUSE_SECONDS = 8, MAX_WAIT_SECONDS = 3600 };

static bool means_yes(const char *value) {
    static const char *const yes[] = {"1", "on", "yes", "true"};
    for (size_t i = 0; value && i < COUNT_OF(yes); i++)
        if (strcasecmp(value, yes[i]) == 0)
            return true;
    return false;
}

bool hub_is_offline(void) {
    return means_yes(variable_read("HF_HUB_OFFLINE") ?: variable_read("TRANSFORMERS_OFFLINE"));
}

static bool read_token(Hub *hub, Error *error) {
    if (means_yes(variable_read("HF_HUB_DISABLE_IMPLICIT_TOKEN")))
        return true;
    AUTO(buffer_free) Buffer file = {0};
    const char *text = variable_read("HF_TOKEN") ?: variable_read("HUGGING_FACE_HUB_TOKEN");
    FilePath path = hub_token_path();
    if (!text && access(path.text, R_OK) == 0 && !file_read_utf8(path.text, &file, error))
        return error_wrap(error, "can't read your Hugging Face token");
    text = text ?: buffer_text(&file) + strspn(buffer_text(&file), " \t\r\n");
    if (*text)
        hub->token = xasprintf("%.*s", (int)strcspn(text, " \t\r\n"), text);
    return true;
}

bool hub_open(Hub *hub, const HubName *name, Error *error) {
    *hub = (Hub){
        .model = name->repository,
        .folder = name->folder.text,
        .endpoint = xstrdup(variable_read("HF_ENDPOINT") ?: "https://huggingface.co"),
        .http = http_new(),
        .files = json_object_new_object(),
    };
    for (size_t end = strlen(hub->endpoint); end > 0 && hub->endpoint[end - 1] == '/'; end--)
        hub->endpoint[end - 1] = '\0';
    return read_token(hub, error);
}

void hub_close(Hub *hub) {
    json_object_put(hub->files);
    http_free(hub->http);
    free(hub->token);
    free(hub->endpoint);
}

static const char *token_advice(const Hub *hub) {
    return hub->token ? "check that your token has access" : "set HF_TOKEN";
}

static bool explain_gate(const Hub *hub, Error *error) {
    return error_set(error, "the model '%s' is gated: accept its terms at %s/%s, and %s",
                     hub->model, hub->endpoint, hub->model, token_advice(hub));
}

static bool explain_status(Hub *hub, const char *url, long status, Error *error) {
    const char *code = http_header(hub->http, "X-Error-Code");
    if (code && strcmp(code, "GatedRepo") == 0)
        return explain_gate(hub, error);
    if (code && strcmp(code, "RevisionNotFound") == 0)
        return error_set(error, "the model '%s' has no branch, tag or commit '%s'", hub->model,
                         hub->revision);
    /* The hub doesn't tell a stranger whether a private model exists. */
    if (!hub->commit[0] && (status == 401 || status == 403 || status == 404))
        return error_set(error,
                         "the model '%s' is not a folder, and %s doesn't offer it (HTTP "
                         "%ld): check the name, or if it is private, %s",
                         hub->model, hub->endpoint, status, token_advice(hub));
    return error_set(error, "%s: HTTP status %ld", url, status);
}

static bool get(Hub *hub, HttpRequest *request, HttpResponse *response, Error *error) {
    request->bearer = hub->token;
    request->stall_seconds = STALL_SECONDS;
    hub->may_pass = true;
    if (!http_send(hub->http, request, response, error))
        return error_wrap(error, "can't download '%s'", hub->model);
    long status = response->status;
    if (status / 100 == 2)
        return true;
    hub->may_pass =
        status == 408 || status == 429 || status == 500 || (status >= 502 && status <= 504);
    return explain_status(hub, request->url, status, error);
}

/* What the last response says of when to come back, or -1. A date in Retry-After is passed over. */
static long seconds_asked(Hub *hub, long status) {
    const char *limit = http_header(hub->http, "RateLimit"); /* "api";r=0;t=55 */
    const char *spent = status == 429 && limit ? strstr(limit, "r=0;") : NULL;
    const char *reset = spent ? strstr(spent, "t=") : NULL;
    const char *text = reset ? reset + 2 : http_header(hub->http, "Retry-After");
    if (!text || !isdigit((unsigned char)*text))
        return -1;
    return MIN(strtol(text, NULL, 10), INT_MAX) + (reset != NULL); /* which was rounded down */
}

/* After a failure with that status, waits for the next try. False if there is to be none. */
static bool await_retry(Hub *hub, long status, int *retries, Error *error) {
    if (hub->is_hasty || !hub->may_pass || *retries == MAX_RETRIES)
        return false;
    long seconds = seconds_asked(hub, status);
    if (seconds > MAX_WAIT_SECONDS)
        return error_wrap(error, "the hub asks for a wait of %ld minutes", seconds / 60);
    if (seconds < 0) /* a transfer that broke off is no sign of a busy hub */
        seconds = status / 100 == 2 ? 1 : MIN(1 << *retries, MAX_PAUSE_SECONDS);
    log_warning("%s; trying again in %ld s (%d of %d)", error->text, seconds, ++*retries,
                MAX_RETRIES);
    sleep((unsigned)seconds);
    return true;
}

static bool get_json(Hub *hub, const char *url, json_object **out, Error *error) {
    HttpResponse response;
    for (int retries = 0; !get(hub, &(HttpRequest){.url = url}, &response, error);)
        if (!await_retry(hub, response.status, &retries, error))
            return false;
    return json_parse(buffer_text(response.body), response.body->length, out, error) ||
           error_wrap(error, "%s", url);
}

static bool resolve_commit(Hub *hub, Error *error) {
    AUTO(buffer_free) Buffer url = {0};
    buffer_printf(&url, "%s/api/models/%s/revision/", hub->endpoint, hub->model);
    for (const char *c = hub->revision; *c; c++) /* as in refs/pr/1 */
        buffer_printf(&url, *c == '/' ? "%%%02X" : "%c", *c);
    AUTO_PUT json_object *info = NULL;
    if (!get_json(hub, url.data, &info, error))
        return false;
    const char *commit = json_text(info, "sha", "");
    if (!hub_is_hex(commit, HUB_COMMIT_DIGITS))
        return error_set(error, "%s names no valid commit", url.data);
    if (hub_is_hex(hub->revision, HUB_COMMIT_DIGITS) && strcmp(commit, hub->revision) != 0)
        return error_set(error, "%s answers with another commit, %s", url.data, commit);
    memcpy(hub->commit, commit, sizeof hub->commit);
    return true;
}

/* Only the query is taken from the link, so that the token stays with the endpoint. */
static char *next_page(Hub *hub, const char *first_page) {
    const char *link = http_header(hub->http, "Link");
    const char *query = link && strstr(link, "rel=\"next\"") ? strchr(link, '?') : NULL;
    return query ? xasprintf("%s%.*s", first_page, (int)strcspn(query, ">"), query) : NULL;
}

static bool list_files(Hub *hub, const char *query, Error *error) {
    AUTO_FREE char *first =
        xasprintf("%s/api/models/%s/tree/%s", hub->endpoint, hub->model, hub->commit);
    AUTO_FREE char *url = xasprintf("%s%s", first, query);
    for (int page = 0; url && page < MAX_PAGES; page++) {
        AUTO_PUT json_object *entries = NULL;
        if (!get_json(hub, url, &entries, error))
            return false;
        for (size_t i = 0; i < json_count(entries); i++) {
            json_object *entry = json_object_array_get_idx(entries, i);
            json_object_object_add(hub->files, json_text(entry, "path", ""),
                                   json_object_get(entry));
        }
        free(url);
        url = next_page(hub, first);
    }
    return true;
}

bool hub_list(Hub *hub, const char *revision, Error *error) {
    hub->revision = revision;
    return resolve_commit(hub, error) && list_files(hub, "", error);
}

bool hub_list_all(Hub *hub, Error *error) {
    return list_files(hub, "?recursive=true", error);
}

bool hub_list_gguf(Hub *hub, Buffer *names, Error *error) {
    if (!hub_list_all(hub, error))
        return false;
    json_object_object_foreach(hub->files, name, entry) {
        (void)entry;
        if (gguf_is_named(name) && hub_has_file(hub, name) && hub_is_plain_path(name))
            names_add(names, name);
    }
    return true;
}

static bool has_entry(const Hub *hub, const char *name, const char *type) {
    return strcmp(json_text(json_member(hub->files, name), "type", ""), type) == 0;
}

bool hub_has_file(const Hub *hub, const char *name) {
    return has_entry(hub, name, "file");
}

bool hub_has_folder(const Hub *hub, const char *name) {
    return has_entry(hub, name, "directory");
}

bool hub_describe(const Hub *hub, const char *name, HubFile *file, Error *error) {
    json_object *entry = json_member(hub->files, name);
    if (!hub_has_file(hub, name))
        return error_set(error, "the model '%s' has no %s", hub->model, name);
    json_object *large = json_member(entry, "lfs");
    const char *checksum = json_text(large ? large : entry, "oid", "");
    double size = json_number(entry, "size", -1);
    if (checksum[0] == '*') /* masked for a reader who hasn't been let in */
        return explain_gate(hub, error);
    if (!hub_is_hex(checksum, large ? 64 : 40) || !(size >= 0 && size < 1e15))
        return error_set(error, "%s gives no valid checksum and size for %s", hub->endpoint, name);
    *file = (HubFile){name, checksum, (uint64_t)size};
    return true;
}

/* Sends the request's range of the file to its sink, or all of the file with status 200. */
static bool hub_read(Hub *hub, const char *name, HttpRequest request, long *status, Error *error) {
    AUTO_FREE char *url =
        xasprintf("%s/%s/resolve/%s/%s", hub->endpoint, hub->model, hub->commit, name);
    request.url = url;
    HttpResponse response;
    bool ok = get(hub, &request, &response, error);
    *status = response.status;
    return ok;
}

typedef struct {
    Buffer *start;
    uint64_t length;
    bool response_begun;
} FileStart;

/* Hangs up on a server that ignores the range, once it has sent enough. */
static bool receive_start(void *context, long status, const char *data, size_t bytes,
                          Error *error) {
    FileStart *wanted = context;
    if (!wanted->response_begun && status != 206)
        buffer_truncate(wanted->start, 0);
    wanted->response_begun = true;
    size_t room = wanted->length - wanted->start->length;
    buffer_add(wanted->start, data, MIN(bytes, room));
    return bytes <= room || error_set(error, "the hub sent more than was asked for");
}

bool hub_read_start(Hub *hub, const HubFile *file, uint64_t length, Buffer *start, Error *error) {
    long status;
    int retries = 0;
    do {
        AUTO_FREE char *range = xasprintf("Range: bytes=%zu-%" PRIu64, start->length, length - 1);
        HttpRequest request = {
            .header = range, .sink = receive_start, .context = &(FileStart){start, length, false}};
        bool ok = hub_read(hub, file->name, request, &status, error);
        if (start->length == length)
            return true;
        if (ok)
            return error_set(error, "the hub sent too little of %s", file->name);
    } while (await_retry(hub, status, &retries, error));
    return false;
}

/* A file's way into the cache: locked, resumable and verified */

enum { BAR_FROM_BYTES = 1 << 20 };

/* A download under way. The digest covers exactly the `have` bytes in the partial file. */
typedef struct {
    const HubFile *file;
    const char *label, *path;
    int fd;
    uint64_t have;
    EVP_MD_CTX *digest;
    Progress progress;
    bool response_begun, hopeless;
} PartialBlob;

static void restart_digest(PartialBlob *partial) {
    bool git_blob = strlen(partial->file->checksum) == 40;
    REQUIRE(EVP_DigestInit_ex(partial->digest, git_blob ? EVP_sha1() : EVP_sha256(), NULL));
    if (git_blob) {
        char header[32];
        int length = snprintf(header, sizeof header, "blob %" PRIu64, partial->file->size);
        EVP_DigestUpdate(partial->digest, header, (size_t)length + 1);
    }
    partial->have = 0;
}

static bool digest_matches(PartialBlob *partial) {
    unsigned char sum[EVP_MAX_MD_SIZE];
    unsigned bytes = 0;
    REQUIRE(EVP_DigestFinal_ex(partial->digest, sum, &bytes));
    char hex[2 * EVP_MAX_MD_SIZE + 1] = "";
    for (size_t i = 0; i < bytes; i++)
        snprintf(hex + 2 * i, 3, "%02x", sum[i]);
    return strcmp(hex, partial->file->checksum) == 0;
}

static bool fail_on_disk(PartialBlob *partial, Error *error) {
    partial->hopeless = true;
    return error_set(error, "can't write %s: %s", partial->path, strerror(errno));
}

static bool discard(PartialBlob *partial, Error *error) {
    restart_digest(partial);
    return ftruncate(partial->fd, 0) == 0 || fail_on_disk(partial, error);
}

static void digest_earlier_bytes(PartialBlob *partial) {
    restart_digest(partial);
    char block[1 << 16];
    for (ssize_t bytes; (bytes = read(partial->fd, block, sizeof block)) > 0;) {
        EVP_DigestUpdate(partial->digest, block, (size_t)bytes);
        partial->have += (uint64_t)bytes;
    }
}

static bool receive(void *context, long status, const char *data, size_t bytes, Error *error) {
    PartialBlob *partial = context;
    const HubFile *file = partial->file;
    bool range_ignored = !partial->response_begun && status != 206;
    partial->response_begun = true;
    if (range_ignored && !discard(partial, error))
        return false;
    if (bytes > file->size - partial->have) {
        partial->hopeless = true;
        return discard(partial, error) &&
               error_set(error, "the hub sent more of %s than the %" PRIu64 " bytes that it lists",
                         file->name, file->size);
    }
    while (bytes > 0) {
        ssize_t written = write(partial->fd, data, bytes);
        if (written < 0)
            return fail_on_disk(partial, error);
        EVP_DigestUpdate(partial->digest, data, (size_t)written);
        partial->have += (uint64_t)written;
        data += written;
        bytes -= (size_t)written;
    }
    if (file->size >= BAR_FROM_BYTES)
        progress_show(&partial->progress, (double)partial->have, "%s, %.0f of %.0f MB",
                      partial->label, (double)partial->have / 1e6, (double)file->size / 1e6);
    return true;
}

/* Goes on for as long as tries get further, so a poor link finishes in the end. */
static bool receive_rest(Hub *hub, PartialBlob *partial, Error *error) {
    const HubFile *file = partial->file;
    partial->progress = progress_start((double)partial->have, (double)file->size);
    uint64_t furthest = partial->have;
    for (int retries = 0; partial->have < file->size;) {
        long status;
        partial->response_begun = false;
        HttpRequest request = {.range_from = partial->have, .sink = receive, .context = partial};
        bool ok = hub_read(hub, file->name, request, &status, error);
        progress_clear(&partial->progress);
        if (partial->hopeless)
            return false;
        if (partial->have == file->size)
            break;
        if (ok)
            error_format(error, "the hub sent only %" PRIu64 " of the %" PRIu64 " bytes of %s",
                         partial->have, file->size, file->name);
        if (partial->have > furthest) {
            log_warning("%s; carrying on", error->text);
            furthest = partial->have;
            retries = 0;
        } else if (!await_retry(hub, status, &retries, error)) {
            return false;
        }
    }
    return true;
}

static bool complete(Hub *hub, PartialBlob *partial, Error *error) {
    const char *name = partial->file->name;
    digest_earlier_bytes(partial);
    bool resumes = partial->have > 0;
    if (resumes)
        log_info("resuming %s after %" PRIu64 " bytes", name, partial->have);
    if (!receive_rest(hub, partial, error))
        return false;
    if (digest_matches(partial))
        return true;
    if (resumes) {
        log_warning("the earlier part of %s is damaged; starting over", name);
        return discard(partial, error) && complete(hub, partial, error);
    }
    unlink(partial->path);
    return error_set(error, "%s arrived with the wrong checksum, and was discarded", name);
}

static bool download(Hub *hub, const HubFile *file, const char *label, const char *blob,
                     Error *error) {
    FilePath path = file_path("%s.incomplete", blob);
    PartialBlob partial = {file, label, path.text, .digest = EVP_MD_CTX_new()};
    partial.fd = open(path.text, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC | O_NOFOLLOW, 0666);
    bool ok = partial.fd >= 0 ? complete(hub, &partial, error) : fail_on_disk(&partial, error);
    if (ok && (fsync(partial.fd) != 0 || rename(path.text, blob) != 0))
        ok = fail_on_disk(&partial, error);
    file_close(&partial.fd);
    EVP_MD_CTX_free(partial.digest);
    return ok;
}

/* The lock that huggingface_hub takes: CACHE/.locks/models--OWNER--NAME/CHECKSUM.lock. */
static int lock_blob(const char *model_folder, const HubFile *file, Error *error) {
    const char *slash = strrchr(model_folder, '/');
    FilePath folder = file_path("%.*s/.locks%s", (int)(slash - model_folder), model_folder, slash);
    FilePath path = file_path("%s/%s.lock", folder.text, file->checksum);
    int fd = -1;
    if (file_make_folders(folder.text, 0777, error) &&
        (fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0664)) < 0)
        error_format(error, "can't open %s: %s", path.text, strerror(errno));
    /* On a file system without locks, the checksum still guards the result. */
    if (fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        log_info("waiting for another download of %s", file->name);
        flock(fd, LOCK_EX);
    }
    return fd;
}

/* -1 if there is no such file. */
static int64_t size_in_cache(const Hub *hub, const HubFile *file, const char *suffix) {
    FilePath path = file_path("%s/blobs/%s%s", hub->folder, file->checksum, suffix);
    struct stat status;
    return stat(path.text, &status) == 0 ? status.st_size : -1;
}

bool blob_is_cached(const Hub *hub, const HubFile *file) {
    return size_in_cache(hub, file, "") == (int64_t)file->size;
}

uint64_t blob_bytes_missing(const Hub *hub, const HubFile *file) {
    if (blob_is_cached(hub, file))
        return 0;
    int64_t begun = size_in_cache(hub, file, ".incomplete");
    return file->size - (begun > 0 ? MIN((uint64_t)begun, file->size) : 0);
}

bool blob_fetch(Hub *hub, const HubFile *file, const char *label, Error *error) {
    AUTO(file_close) int lock = lock_blob(hub->folder, file, error);
    if (lock < 0)
        return false;
    FilePath folder = file_path("%s/blobs", hub->folder);
    FilePath blob = file_path("%s/%s", folder.text, file->checksum);
    return blob_is_cached(hub, file) || (file_make_folders(folder.text, 0777, error) &&
                                         download(hub, file, label, blob.text, error));
}
