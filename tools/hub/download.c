#include "download.h"

#include <errno.h>
#include <stdio.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "../cli/command.h"
#include "base/arguments.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/gguf_name.h"
#include "checkpoint/hub_cache.h"
#include "checkpoint/safetensors.h"
#include "model/tower_files.h"
#include "preflight.h"
#include "store.h"

/* Everything but the weights. These names are ours, and those of shards and modules are checked, so
 * no other name from the hub ever becomes a path. */
static const char *const small_files[] = {
    "config.json",         "generation_config.json", "hf_quant_config.json",
    "tokenizer.json",      "tokenizer_config.json",  "special_tokens_map.json",
    "chat_template.jinja", "chat_template.json",     SAFETENSORS_INDEX,
    IMAGE_PROCESSOR_FILE,  PROCESSOR_FILE,
};

/* FOLDER/KIND/COMMIT/NAME */
static FilePath path_of(const char *folder, const char *kind, const char *commit,
                        const char *name) {
    return file_path("%s/%s/%s/%s", folder, kind, commit, name);
}

/* Puts a file with that text, or a link to it, at `path` in one step. */
static bool publish(const char *path, const char *text, bool as_link, Error *error) {
    FilePath parent = file_path("%.*s", (int)(strrchr(path, '/') - path), path);
    FilePath draft = file_path("%s.%d.incomplete", path, getpid());
    if (!file_make_folders(parent.text, 0777, error))
        return false;
    unlink(draft.text);
    FILE *file = as_link ? NULL : fopen(draft.text, "wxe");
    bool ok = as_link ? symlink(text, draft.text) == 0 : file && fputs(text, file) >= 0;
    if ((!file || fclose(file) == 0) && ok && rename(draft.text, path) == 0)
        return true;
    error_format(error, "can't write %s: %s", path, strerror(errno));
    unlink(draft.text);
    return false;
}

static bool link_blob(const Hub *hub, const HubFile *file, Error *error) {
    FilePath link = path_of(hub->folder, "snapshots", hub->commit, file->name);
    AUTO(buffer_free) Buffer target = {0};
    for (const char *slash = file->name; (slash = strchr(slash, '/')); slash++)
        buffer_add_text(&target, "../");
    buffer_printf(&target, "../../blobs/%s", file->checksum);
    return publish(link.text, target.data, true, error);
}

static bool fetch_file(Hub *hub, const char *name, const char *label, Error *error) {
    HubFile file;
    return hub_describe(hub, name, &file, error) && blob_fetch(hub, &file, label, error) &&
           link_blob(hub, &file, error);
}

static bool note_absent(const Hub *hub, const char *name, Error *error) {
    FilePath path = path_of(hub->folder, ".no_exist", hub->commit, name);
    return publish(path.text, "", false, error);
}

static bool check_room(const Hub *hub, uint64_t bytes, Error *error) {
    struct statvfs disk;
    if (statvfs(hub->folder, &disk) != 0 || disk.f_blocks == 0)
        return true;
    double available = (double)disk.f_bavail * (double)disk.f_frsize;
    return (double)bytes <= available ||
           error_set(error,
                     "the weights need %.1f GB, and the disk of %s has %.1f GB free; "
                     "HF_HOME moves the cache",
                     (double)bytes / 1e9, hub->folder, available / 1e9);
}

/* `model` names the shards that make the model, among all of `names`. `settings` is as for
 * preflight_check(). */
static bool fetch_weights(Hub *hub, const Buffer *names, const Buffer *model, const char *settings,
                          Error *error) {
    if (hub->previews)
        return preflight_write_headers(hub, path_of(hub->folder, "snapshots", hub->commit, "").text,
                                       names, !settings, error);
    uint64_t missing = 0;
    int count = 0, number = 0;
    FOR_EACH_NAME(name, names) {
        HubFile file;
        if (!hub_describe(hub, name, &file, error))
            return false;
        missing += blob_bytes_missing(hub, &file);
        count++;
    }
    bool ok = (!missing || preflight_check(hub, settings, model, error)) &&
              file_make_folders(hub->folder, 0777, error) && check_room(hub, missing, error);
    FOR_EACH_NAME(name, names) {
        char label[48] = "weights";
        if (count > 1)
            snprintf(label, sizeof label, "weights %d/%d", ++number, count);
        ok = ok && fetch_file(hub, name, label, error);
    }
    return ok;
}

static bool fetch_if_present(Hub *hub, const char *name, Error *error) {
    return hub_has_file(hub, name) ? fetch_file(hub, name, name, error)
                                   : note_absent(hub, name, error);
}

/* The settings of sentence-transformers, of which some are in folders. */
static bool fetch_modules(Hub *hub, const char *snapshot, Error *error) {
    AUTO(buffer_free) Buffer names = {0};
    bool ok =
        fetch_if_present(hub, MODULES_FILE, error) &&
        (pipeline_list_files(snapshot, &names, error) || preflight_refuse(hub, snapshot, error)) &&
        (!names.length || hub_list_all(hub, error));
    FOR_EACH_NAME(name, &names)
        ok = ok && fetch_if_present(hub, name, error);
    return ok;
}

/* Of the templates in that folder, only the one for requests with tools is ever chosen. */
static bool fetch_tool_template(Hub *hub, Error *error) {
    const char *name = "additional_chat_templates/tool_use.jinja";
    return !hub_has_folder(hub, "additional_chat_templates") ||
           (hub_list_all(hub, error) && fetch_if_present(hub, name, error));
}

/* The weights come last, so that a download which was cut short never passes for a whole one. */
static bool fetch_safetensors(Hub *hub, Error *error) {
    HubFile file;
    if (!hub_describe(hub, "config.json", &file, error) ||
        !hub_describe(hub, "tokenizer.json", &file, error))
        return false;
    if (!hub->previews)
        log_info("downloading %s to %s", hub->model, hub->folder);
    for (size_t i = 0; i < COUNT_OF(small_files); i++)
        if (!fetch_if_present(hub, small_files[i], error))
            return false;
    AUTO_FREE char *snapshot = xasprintf("%s/snapshots/%s", hub->folder, hub->commit);
    AUTO(buffer_free) Buffer weights = {0};
    return fetch_tool_template(hub, error) && fetch_modules(hub, snapshot, error) &&
           hub_list_shards(snapshot, hub_has_file(hub, SAFETENSORS_FILE), &weights, error) &&
           fetch_weights(hub, &weights, &weights, snapshot, error);
}

static void add_shards(Buffer *names, const char *first) {
    for (int number = 1; first && number <= gguf_name_parse(first).count; number++)
        names_add(names, gguf_shard_path(first, number).text);
}

/* The revision may have moved since another type was fetched, which should stay usable. */
static bool link_cached(const Hub *hub, const Buffer *names, Error *error) {
    FOR_EACH_NAME(name, names) {
        HubFile file;
        if (hub_describe(hub, name, &file, &(Error){0}) && blob_is_cached(hub, &file) &&
            !link_blob(hub, &file, error))
            return false;
    }
    return true;
}

/* Under this name the cache notes that a GGUF model has no mmproj file. */
static FilePath mmproj_note(const char *model) {
    return file_path("%s.mmproj", basename(model));
}

static bool fetch_gguf(Hub *hub, const char *tag, Error *error) {
    AUTO(buffer_free) Buffer names = {0}, wanted = {0}, shards = {0};
    if (!hub_list_gguf(hub, &names, error))
        return false;
    if (!*tag && gguf_count_models(&names) == 0)
        return error_set(error, "the model '%s' has no safetensors weights and no GGUF file",
                         hub->model);
    const char *chosen = gguf_choose(&names, tag, error);
    if (!chosen)
        return error_wrap(error, "the model '%s'", hub->model);
    if (!hub->previews)
        log_info("downloading %s of %s to %s", chosen, hub->model, hub->folder);
    const char *mmproj = gguf_choose_mmproj(&names, chosen);
    add_shards(&shards, chosen);
    add_shards(&wanted, gguf_choose_mtp(&names, chosen));
    add_shards(&wanted, mmproj);
    add_shards(&wanted, chosen);
    return fetch_weights(hub, &wanted, &shards, NULL, error) && link_cached(hub, &names, error) &&
           (mmproj || note_absent(hub, mmproj_note(chosen).text, error));
}

static void restore_umask(const mode_t *mask) {
    umask(*mask);
}

/* A setgid store that its group may write is shared by that group's users, whatever their umasks.
 * Returns the mask as it was. */
static mode_t share_with_group(void) {
    mode_t mask = umask(077);
    struct stat store;
    bool is_shared = stat(hub_cache_folder().text, &store) == 0 && store.st_mode & S_ISGID &&
                     store.st_mode & S_IWGRP;
    umask(is_shared ? mask & ~(mode_t)S_IRWXG : mask);
    return mask;
}

/* `commit`, unless NULL, is a cached one to complete, in place of the revision's newest. The ref
 * moves last. */
static bool fetch(const HubName *name, const char *commit, bool previews, Error *error) {
    AUTO(restore_umask) mode_t mask = share_with_group();
    AUTO(hub_close) Hub hub = {0};
    if (!hub_open(&hub, name, error))
        return false;
    hub.is_hasty = commit != NULL;
    hub.previews = previews;
    if (!hub_list(&hub, commit ?: name->revision, error))
        return false;
    bool is_gguf = *name->tag ||
                   !(hub_has_file(&hub, SAFETENSORS_FILE) || hub_has_file(&hub, SAFETENSORS_INDEX));
    FilePath ref = file_path("%s/refs/%s", hub.folder, name->revision);
    return (is_gguf ? fetch_gguf(&hub, name->tag, error) : fetch_safetensors(&hub, error)) &&
           (strcmp(name->revision, hub.commit) == 0 || publish(ref.text, hub.commit, false, error));
}

/* Whether the cache has the file, or knows that the model has none. */
static bool is_settled(const char *folder, const char *commit, const char *name) {
    return file_exists(path_of(folder, "snapshots", commit, name).text) ||
           file_exists(path_of(folder, ".no_exist", commit, name).text);
}

static json_object *read_cached(const char *folder, const char *commit, const char *name) {
    return json_read_object(path_of(folder, "snapshots", commit, name).text, &(Error){0});
}

/* A model loads without its chat template, its sampling defaults, its image processor and
 * ModelOpt's list of formats, but answers worse, and the program that filled the cache may have had
 * no use for them. */
static bool has_settings(const char *folder, const char *commit) {
    AUTO_PUT json_object *text = read_cached(folder, commit, "tokenizer_config.json");
    AUTO_PUT json_object *model = read_cached(folder, commit, "config.json");
    const char *method = json_text(json_member(model, "quantization_config"), "quant_method", "");
    return is_settled(folder, commit, "generation_config.json") &&
           is_settled(folder, commit, "tokenizer_config.json") &&
           (json_member(text, "chat_template") ||
            is_settled(folder, commit, "chat_template.jinja")) &&
           (!json_member(model, "vision_config") ||
            is_settled(folder, commit, IMAGE_PROCESSOR_FILE)) &&
           (strcmp(method, "modelopt") != 0 || is_settled(folder, commit, "hf_quant_config.json"));
}

/* transformers fetches none of the modules' files, and a model that lacks them would pool
 * otherwise. A decoder that embeds then looks like a chat model, but for its name. */
static bool has_modules(const HubName *name, const char *commit, const char *snapshot) {
    AUTO(buffer_free) Buffer names = {0};
    Pipeline pipeline;
    if (!pipeline_read(snapshot, &pipeline, &(Error){0}) || pipeline.task != TASK_GENERATE ||
        strcasestr(name->repository, "embed"))
        names_add(&names, MODULES_FILE);
    bool has_all = pipeline_list_files(snapshot, &names, &(Error){0});
    FOR_EACH_NAME(file, &names)
        has_all &= is_settled(name->folder.text, commit, file);
    return has_all;
}

/* What the cache has will serve, but the hub may have more that belongs to it. */
static void complete_cached(const HubName *name, const char *found) {
    AUTO_FREE char *commit = hub_cached_commit(name);
    Error error;
    if (file_is_folder(found)) {
        if (commit &&
            !(has_settings(name->folder.text, commit) && has_modules(name, commit, found)) &&
            !fetch(name, commit, false, &error))
            log_warning("serving the cached files, which may lack settings: %s", error.text);
        return;
    }
    bool lacks_mmproj = commit && !is_settled(name->folder.text, commit, mmproj_note(found).text) &&
                        gguf_lacks_mmproj(found);
    if ((lacks_mmproj || !gguf_fits_exactly(found, name->tag)) &&
        !fetch(name, commit, false, &error))
        log_warning("serving the cached %s: %s", basename(found), error.text);
}

bool download_if_missing(const char *model, const char *revision, Error *error) {
    AUTO_FREE char *found = checkpoint_locate(model, revision, error);
    if (file_exists(model)) {
        if (revision && strcmp(revision, "main") != 0)
            log_warning("--revision has no effect on a file or a folder");
        return found;
    }
    HubName name;
    if (!hub_parse_name(model, revision, &name, error))
        return false;
    if (hub_is_offline())
        return found || error_wrap(error, "HF_HUB_OFFLINE is set");
    if (found)
        complete_cached(&name, found);
    return found || fetch(&name, NULL, false, error);
}

/* The temporary folder takes the cache's place, and so has the model's folder and its locks. */
bool preview_fetch(Preview *preview, const char *model, const char *revision, Error *error) {
    HubName name;
    if (!hub_parse_name(model, revision, &name, error) ||
        !(preview->folder = preflight_make_folder(error)))
        return false;
    name.folder = file_path("%s/model", preview->folder);
    return fetch(&name, NULL, true, error) && (preview->path = hub_locate(&name, error));
}

void preview_close(Preview *preview) {
    if (preview->folder)
        tree_remove(preview->folder);
    free(preview->folder);
    free(preview->path);
}

/* `coppice download`: fetches a model ahead of services that are started one by one */

static bool download_and_print(const char *model, const char *revision, Error *error) {
    AUTO_FREE char *path = download_if_missing(model, revision, error)
                               ? checkpoint_locate(model, revision, error)
                               : NULL;
    return path && puts(path) >= 0;
}

static const char no_model[] = "name a model, such as HuggingFaceTB/SmolLM2-360M-Instruct";

/* Those of COPPICE_MODEL or of a file, as a server reads them. Either text may be NULL. */
static Status download_for_server(const char *config, const char *revision, Error *error) {
    Options options;
    char *arguments[4];
    int count = 0;
    if (config)
        arguments[count++] = "--config", arguments[count++] = (char *)config;
    if (revision)
        arguments[count++] = "--revision", arguments[count++] = (char *)revision;
    if (!command_parse(&(Syntax){"", .options = &options, .takes_models = true}, count, arguments,
                       error))
        return STATUS_USAGE;
    if (!options.model)
        return usage_error(error, "%s", no_model);
    for (int i = 0; i < options.model_count; i++) {
        Options own = options_of_model(&options, i, true);
        if (!download_and_print(own.model, own.revision, error))
            return STATUS_FAILED;
    }
    return STATUS_OK;
}

Status download_command(int count, char **arguments, Error *error) {
    Repeats models = {0};
    const char *operand = NULL, *revision = NULL, *config = NULL;
    const Flag flags[] = {
        {"--model", "MODEL", "a Hugging Face name; may be repeated (default: COPPICE_MODEL)",
         .repeats = &models},
        {"--revision", "NAME", "branch, tag or commit (default: COPPICE_REVISION, or main)",
         .text = &revision},
        {"--config", "FILE", "a server's, whose models to fetch where none is named",
         .text = &config},
        {0},
    };
    Syntax syntax = {"coppice download [MODEL] [options]", flags, .operand = &operand};
    if (!command_parse(&syntax, count, arguments, error))
        return STATUS_USAGE;
    if (operand)
        models = (Repeats){{operand}, 1};
    if (models.count && !*models.texts[0])
        return usage_error(error, "%s", no_model);
    log_configure("download", LOG_INFO);
    if (!models.count)
        return download_for_server(config, revision, error);
    revision = revision ?: variable_read("COPPICE_REVISION") ?: "main";
    for (int i = 0; i < models.count; i++)
        if (!download_and_print(models.texts[i], revision, error))
            return STATUS_FAILED;
    return STATUS_OK;
}
