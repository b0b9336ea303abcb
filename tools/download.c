#include "download.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "blob.h"

/* Everything but the weights. These names are ours, and those of shards are checked, so no other
 * name from the hub ever becomes a path. */
static const char *const small_files[] = {
    "config.json",           "generation_config.json",  "hf_quant_config.json", "tokenizer.json",
    "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",  HUB_WEIGHT_INDEX,
};

typedef struct {
    Hub hub;
    char *folder; /* the model's, in the cache */
} Download;

/* FOLDER/KIND/COMMIT/NAME */
static char *path_of(const char *folder, const char *kind, const char *commit, const char *name) {
    return xasprintf("%s/%s/%s/%s", folder, kind, commit, name);
}

/* Puts a file with that text, or a link to it, at `path` in one step. */
static bool publish(const char *path, const char *text, bool as_link, Error *error) {
    char *parent = xasprintf("%.*s", (int)(strrchr(path, '/') - path), path);
    char *draft = xasprintf("%s.%d.incomplete", path, getpid());
    bool ok = file_make_folders(parent, 0777, error);
    if (ok) {
        unlink(draft);
        FILE *file = as_link ? NULL : fopen(draft, "wxe");
        ok = as_link ? symlink(text, draft) == 0 : file && fputs(text, file) >= 0;
        ok = (!file || fclose(file) == 0) && ok && rename(draft, path) == 0;
        if (!ok) {
            error_format(error, "can't write %s: %s", path, strerror(errno));
            unlink(draft);
        }
    }
    free(draft);
    free(parent);
    return ok;
}

static bool fetch_file(Download *download, const char *name, const char *label, Error *error) {
    HubFile file;
    if (!hub_describe(&download->hub, name, &file, error) ||
        !blob_fetch(&download->hub, download->folder, &file, label, error))
        return false;
    char *link = path_of(download->folder, "snapshots", download->hub.commit, name);
    char *target = xasprintf("../../blobs/%s", file.checksum);
    bool ok = publish(link, target, true, error);
    free(target);
    free(link);
    return ok;
}

static bool note_absent(const Download *download, const char *name, Error *error) {
    char *path = path_of(download->folder, ".no_exist", download->hub.commit, name);
    bool ok = publish(path, "", false, error);
    free(path);
    return ok;
}

static bool check_servable(const Hub *hub, Error *error) {
    if (!hub_has_file(hub, HUB_WEIGHTS) && !hub_has_file(hub, HUB_WEIGHT_INDEX))
        return error_set(
            error, "the model '%s' has no safetensors weights%s", hub->model,
            hub_has_suffix(hub, ".gguf") ? ", only GGUF files, which this version can't read" : "");
    HubFile file;
    return hub_describe(hub, "config.json", &file, error) &&
           hub_describe(hub, "tokenizer.json", &file, error);
}

static bool check_room(const Download *download, uint64_t bytes, Error *error) {
    struct statvfs disk;
    if (statvfs(download->folder, &disk) != 0 || disk.f_blocks == 0)
        return true;
    double available = (double)disk.f_bavail * (double)disk.f_frsize;
    return (double)bytes <= available ||
           error_set(error,
                     "the weights need %.1f GB, and the disk of %s has %.1f GB free; "
                     "HF_HOME moves the cache",
                     (double)bytes / 1e9, download->folder, available / 1e9);
}

/* `names` are each followed by a NUL. */
static bool fetch_weights(Download *download, const Buffer *names, Error *error) {
    const char *end = names->data + names->length;
    uint64_t missing = 0;
    int count = 0, number = 0;
    for (const char *name = names->data; name < end; name += strlen(name) + 1, count++) {
        HubFile file;
        if (!hub_describe(&download->hub, name, &file, error))
            return false;
        missing += blob_bytes_missing(download->folder, &file);
    }
    bool ok = check_room(download, missing, error);
    for (const char *name = names->data; ok && name < end; name += strlen(name) + 1) {
        char label[48] = "weights";
        if (count > 1)
            snprintf(label, sizeof label, "weights %d/%d", ++number, count);
        ok = fetch_file(download, name, label, error);
    }
    return ok;
}

/* The weights come after the small files and refs/main after all, so that a download which was cut
 * short never passes for a whole one. */
static bool fetch_snapshot(Download *download, Error *error) {
    Hub *hub = &download->hub;
    for (size_t i = 0; i < COUNT_OF(small_files); i++) {
        const char *name = small_files[i];
        if (!(hub_has_file(hub, name) ? fetch_file(download, name, name, error)
                                      : note_absent(download, name, error)))
            return false;
    }
    char *index = path_of(download->folder, "snapshots", hub->commit, HUB_WEIGHT_INDEX);
    char *ref = xasprintf("%s/refs/main", download->folder);
    Buffer weights = {0};
    bool ok = true;
    if (hub_has_file(hub, HUB_WEIGHT_INDEX))
        ok = hub_list_shards(index, &weights, error);
    else
        buffer_add(&weights, HUB_WEIGHTS, sizeof HUB_WEIGHTS);
    ok = ok && fetch_weights(download, &weights, error) && publish(ref, hub->commit, false, error);
    buffer_free(&weights);
    free(ref);
    free(index);
    return ok;
}

static bool fetch(const char *model, const char *commit, Error *error) {
    Download download = {.folder = hub_model_folder(model)};
    hub_open(&download.hub, model);
    bool ok = hub_list(&download.hub, commit, error) && check_servable(&download.hub, error);
    if (ok)
        log_info("downloading %s to %s", model, download.folder);
    ok = ok && fetch_snapshot(&download, error);
    hub_close(&download.hub);
    free(download.folder);
    return ok;
}

/* Whether the cache has the file, or knows that the model has none. */
static bool is_settled(const char *folder, const char *commit, const char *name) {
    char *present = path_of(folder, "snapshots", commit, name);
    char *absent = path_of(folder, ".no_exist", commit, name);
    bool settled = file_exists(present) || file_exists(absent);
    free(absent);
    free(present);
    return settled;
}

/* A model loads without its chat template and its sampling defaults, but answers worse, and the
 * program that filled the cache may have had no use for them. */
static bool has_settings(const char *model, const char *commit) {
    char *folder = hub_model_folder(model);
    char *path = path_of(folder, "snapshots", commit, "tokenizer_config.json");
    Error ignored;
    json_object *config = json_read_object(path, &ignored);
    bool settled =
        is_settled(folder, commit, "generation_config.json") &&
        is_settled(folder, commit, "tokenizer_config.json") &&
        (json_member(config, "chat_template") || is_settled(folder, commit, "chat_template.jinja"));
    json_object_put(config);
    free(path);
    free(folder);
    return settled;
}

static bool is_offline(void) {
    static const char *const yes[] = {"1", "on", "yes", "true"};
    const char *value = getenv("HF_HUB_OFFLINE");
    for (size_t i = 0; value && i < COUNT_OF(yes); i++)
        if (strcasecmp(value, yes[i]) == 0)
            return true;
    return false;
}

bool download_if_missing(const char *model, Error *error) {
    if (file_is_folder(model))
        return true;
    if (!hub_check_name(model, error))
        return false;
    char *snapshot = checkpoint_locate(model, error);
    if (!snapshot)
        return is_offline() ? error_wrap(error, "HF_HUB_OFFLINE is set")
                            : fetch(model, NULL, error);
    const char *commit = strrchr(snapshot, '/') + 1;
    if (!is_offline() && !has_settings(model, commit) && !fetch(model, commit, error))
        log_warning("serving the cached files, which may lack settings: %s", error->text);
    free(snapshot);
    return true;
}
