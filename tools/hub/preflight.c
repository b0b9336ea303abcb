#include "preflight.h"

#include <errno.h>
#include <unistd.h>

#include "../cli/launcher.h"
#include "base/arguments.h"
#include "base/child.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/gguf.h"
#include "checkpoint/quantization.h"
#include "checkpoint/safetensors.h"
#include "model/recipe.h"
#include "store.h"

typedef struct {
    HubFile file;
    Buffer bytes;
} ShardHeader;

bool preflight_reword(const char *model, const char *folder, Error *error) {
    AUTO(buffer_free) Buffer text = {0};
    const char *rest = error->text;
    for (const char *found; (found = strstr(rest, folder)); rest = found + strlen(folder))
        buffer_printf(&text, "%.*s%s", (int)(found - rest), rest, model);
    buffer_add_text(&text, rest);
    return error_set(error, "%s", buffer_text(&text));
}

bool preflight_refuse(const Hub *hub, const char *folder, Error *error) {
    preflight_reword(hub->model, folder, error);
    return error_wrap(error, "the weights were not downloaded, since they can't be served");
}

char *preflight_make_folder(Error *error) {
    FilePath folder = file_path("%s/coppice-headers-XXXXXX", variable_read("TMPDIR") ?: "/tmp");
    if (mkdtemp(folder.text))
        return xstrdup(folder.text);
    error_format(error, "can't make %s: %s", folder.text, strerror(errno));
    return NULL;
}

static bool check_settings(const char *folder, Error *error) {
    ModelConfig config;
    AUTO_PUT json_object *quantization = NULL;
    return config_read(folder, &config, error) && quantization_read(folder, &quantization, error);
}

/* Only its refusal counts. Any other failure will show when the service starts. */
static bool check_tokenizer(const char *path, Error *error) {
    enum { TIMEOUT_MS = 60000 };
    FilePath program = launcher_program(ROLE_TOKENIZER);
    AUTO(buffer_free) Buffer reason = {0};
    Child child;
    bool is_refused =
        child_start(&child, (const char *[]){program.text, CHECK_ARGUMENT, path, NULL}, -1,
                    error) &&
        child_finish(&child, clock_ms() + TIMEOUT_MS, &reason, error) == 1;
    return !is_refused || error_set(error, "%s", buffer_text(&reason));
}

static bool fetch_header(Hub *hub, const char *name, bool is_gguf, ShardHeader *header,
                         Error *error) {
    if (!hub_describe(hub, name, &header->file, error))
        return false;
    for (uint64_t size = header->file.size;;) {
        uint64_t wanted = is_gguf ? gguf_header_bytes(&header->bytes, size)
                                  : safetensors_header_bytes(&header->bytes);
        wanted = MIN(wanted, size);
        if (wanted <= header->bytes.length)
            return true;
        if (!hub_read_start(hub, &header->file, wanted, &header->bytes, error))
            return false;
    }
}

static bool write_hollow(const char *folder, const ShardHeader *header, Error *error) {
    const char *name = basename(header->file.name);
    AUTO_FREE char *path = xasprintf("%s/%s", folder, name);
    return file_write_in(folder, name, buffer_text(&header->bytes), header->bytes.length, error) &&
           (truncate(path, (off_t)header->file.size) == 0 ||
            error_set(error, "%s: %s", path, strerror(errno)));
}

bool preflight_write_headers(Hub *hub, const char *folder, const Buffer *names, bool is_gguf,
                             Error *error) {
    bool ok = true;
    FOR_EACH_NAME(name, names) {
        ShardHeader header = {0};
        FilePath parent = file_path("%s/%.*s", folder, (int)(basename(name) - name), name);
        ok = ok && fetch_header(hub, name, is_gguf, &header, error) &&
             file_make_folders(parent.text, 0700, error) &&
             write_hollow(parent.text, &header, error);
        buffer_free(&header.bytes);
    }
    return ok;
}

/* A shard that the cache has already is left out, since its header stands in for it. */
static bool link_settings(const char *folder, const char *settings, Error *error) {
    AUTO_FREE char *absolute = realpath(settings, NULL);
    AUTO(buffer_free) Buffer names = {0};
    bool ok = absolute && file_list_folder(absolute, &names);
    FOR_EACH_NAME(name, &names) {
        AUTO_FREE char *from = xasprintf("%s/%s", absolute, name),
                       *to = xasprintf("%s/%s", folder, name);
        ok = ok && (symlink(from, to) == 0 || errno == EEXIST);
    }
    if (!ok)
        error_format(error, "can't link to %s: %s", settings, strerror(errno));
    return ok;
}

/* False if no check could be made. Otherwise *passed is its verdict. */
static bool try_headers(const Hub *hub, const char *settings, const ShardHeader *headers, int count,
                        bool *passed, Error *error) {
    AUTO_FREE char *folder = preflight_make_folder(error);
    if (!folder)
        return false;
    bool ok = true;
    for (int i = 0; ok && i < count; i++)
        ok = write_hollow(folder, &headers[i], error);
    ok = ok && (!settings || link_settings(folder, settings, error));
    if (ok) {
        AUTO_FREE char *first = xasprintf("%s/%s", folder, basename(headers->file.name));
        const char *path = settings ? folder : first;
        *passed = (checkpoint_check_headers(path, error) && check_tokenizer(path, error)) ||
                  preflight_refuse(hub, folder, error);
    }
    tree_remove(folder);
    return ok;
}

/* The network's part comes before the folder is made, so that an interruption seldom leaves one. */
bool preflight_check(Hub *hub, const char *settings, const Buffer *shards, Error *error) {
    if (settings && !check_settings(settings, error))
        return preflight_refuse(hub, settings, error);
    AUTO_FREE ShardHeader *headers = NULL;
    int count = 0;
    bool ok = true, passed = true;
    FOR_EACH_NAME(name, shards) {
        headers = xrealloc(headers, (count + 1) * sizeof *headers);
        headers[count] = (ShardHeader){0};
        ok = ok && fetch_header(hub, name, !settings, &headers[count], error);
        count++;
    }
    if (count && !(ok && try_headers(hub, settings, headers, count, &passed, error)))
        log_warning("the weights can't be checked before they are downloaded: %s", error->text);
    for (int i = 0; i < count; i++)
        buffer_free(&headers[i].bytes);
    return passed;
}
