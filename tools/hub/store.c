#include "store.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "../cli/command.h"
#include "base/memory.h"
#include "checkpoint/gguf_name.h"
#include "checkpoint/hub_cache.h"
#include "checkpoint/safetensors.h"

/* A folder's whole contents, found without following a link. Only its entries are ever deleted. */

typedef struct {
    char *name;         /* from the tree's folder */
    struct stat own;    /* of a link itself */
    struct stat target; /* of what it leads to; zeros if that is nothing */
    bool goes;
} Entry;

typedef struct {
    FilePath folder;
    Entry *entries; /* a folder comes after what is in it */
    int count;
} Tree;

#define EACH_ENTRY(entry, tree)                                                                    \
    for (Entry *entry = (tree)->entries; entry && entry < (tree)->entries + (tree)->count; entry++)

static FilePath path_of(const Tree *tree, const char *name) {
    return file_path("%s/%s", tree->folder.text, name);
}

/* `below` is empty, or ends in a slash. */
static bool tree_read(Tree *tree, const char *below, Error *error) {
    AUTO(buffer_free) Buffer names = {0};
    if (!file_list_folder(path_of(tree, below).text, &names))
        return error_set(error, "can't read %s: %s", path_of(tree, below).text, strerror(errno));
    FOR_EACH_NAME(name, &names) {
        Entry entry = {0};
        AUTO_FREE char *path = xasprintf("%s/%s%s", tree->folder.text, below, name);
        AUTO_FREE char *inner = xasprintf("%s%s/", below, name);
        if (lstat(path, &entry.own) != 0)
            continue;
        if (S_ISDIR(entry.own.st_mode) && !tree_read(tree, inner, error))
            return false;
        if (stat(path, &entry.target) != 0)
            entry.target = (struct stat){0};
        entry.name = xasprintf("%s%s", below, name);
        tree->entries = xrealloc(tree->entries, (tree->count + 1) * sizeof entry);
        tree->entries[tree->count++] = entry;
    }
    return true;
}

static void tree_free(Tree *tree) {
    EACH_ENTRY(entry, tree)
    free(entry->name);
    free(tree->entries);
}

void tree_remove(const char *folder) {
    AUTO(tree_free) Tree tree = {file_path("%s", folder), NULL, 0};
    tree_read(&tree, "", &(Error){0});
    EACH_ENTRY(entry, &tree)
    remove(path_of(&tree, entry->name).text);
    rmdir(folder);
}

/* The rest of the entry's name, if it lies in that folder. */
static const char *name_in(const Entry *entry, const char *folder) {
    size_t length = strlen(folder);
    bool is_in = strncmp(entry->name, folder, length) == 0 && entry->name[length] == '/';
    return is_in ? entry->name + length + 1 : NULL;
}

static bool is_same_file(const struct stat *a, const struct stat *b) {
    return S_ISREG(a->st_mode) && a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* A model's folder */

/* The commit, if the entry is a snapshot's folder. */
static const char *commit_of(const Entry *entry) {
    const char *name = name_in(entry, "snapshots");
    return name && hub_is_hex(name, HUB_COMMIT_DIGITS) ? name : NULL;
}

/* The branch or tag, if the entry is one that names the commit. */
static const char *ref_to(const Tree *tree, const Entry *entry, const char *commit) {
    const char *ref = name_in(entry, "refs");
    char line[64];
    if (!ref || !S_ISREG(entry->own.st_mode))
        return NULL;
    file_read_line(path_of(tree, entry->name).text, line, sizeof line);
    return strncmp(line, commit, HUB_COMMIT_DIGITS) == 0 ? ref : NULL;
}

/* Lists a snapshot's GGUF files that stay, and says whether it has safetensors. */
static bool list_weights(const Tree *tree, const Entry *snapshot, Buffer *ggufs) {
    bool has_safetensors = false;
    EACH_ENTRY(entry, tree) {
        const char *name = entry->goes ? NULL : name_in(entry, snapshot->name);
        if (name && gguf_is_named(name))
            names_add(ggufs, name);
        has_safetensors |=
            name && (strcmp(name, SAFETENSORS_FILE) == 0 || strcmp(name, SAFETENSORS_INDEX) == 0);
    }
    return has_safetensors;
}

static bool is_shard_of(const char *name, const char *first) {
    return name && gguf_is_named(name) && strcmp(gguf_shard_path(name, 1).text, first) == 0;
}

static FilePath size_text(double bytes) {
    return bytes < 1e9 ? file_path("%.1f MB", bytes / 1e6) : file_path("%.1f GB", bytes / 1e9);
}

/* `coppice list` */

static void print_row(const char *size, const char *revision, const char *model, const char *note) {
    printf("%9s  %-12s  %s%s\n", size, revision, model, note);
}

/* The model of that first GGUF shard, or with "" all else in the snapshot. */
static void print_model(const Tree *tree, const Entry *snapshot, HubName *name, const char *gguf) {
    const char *commit = commit_of(snapshot);
    REQUIRE(commit);
    double bytes = 0;
    AUTO(buffer_free) Buffer refs = {0};
    EACH_ENTRY(entry, tree) {
        const char *file = name_in(entry, snapshot->name);
        if (file && S_ISREG(entry->target.st_mode) &&
            (*gguf ? is_shard_of(file, gguf) : !gguf_is_named(file)))
            bytes += (double)entry->target.st_size;
        const char *ref = ref_to(tree, entry, commit);
        if (ref && hub_is_plain_path(ref))
            buffer_printf(&refs, "%s%s", refs.length ? "," : "", ref);
    }
    snprintf(name->revision, sizeof name->revision, "%s", commit);
    snprintf(name->tag, sizeof name->tag, "%s", gguf);
    AUTO_FREE char *found = hub_locate(name, &(Error){0});
    print_row(size_text(bytes).text, refs.length ? refs.data : name->revision,
              file_path("%s%s%s", name->repository, *gguf ? ":" : "", gguf).text,
              found ? "" : "  (incomplete)");
}

static void print_snapshot(const Tree *tree, const Entry *snapshot, HubName *name) {
    AUTO(buffer_free) Buffer ggufs = {0};
    if (list_weights(tree, snapshot, &ggufs) || gguf_count_models(&ggufs) == 0)
        print_model(tree, snapshot, name, "");
    FOR_EACH_NAME(file, &ggufs) {
        AUTO(buffer_free) Buffer alone = {0};
        names_add(&alone, file);
        if (gguf_count_models(&alone) && hub_is_plain_path(file))
            print_model(tree, snapshot, name, file);
    }
}

/* Adds the room that it takes to *total. */
static bool print_repository(HubName *name, double *total, Error *error) {
    AUTO(tree_free) Tree tree = {name->folder, NULL, 0};
    if (!tree_read(&tree, "", error))
        return false;
    double unfinished = 0;
    EACH_ENTRY(entry, &tree) {
        if (commit_of(entry))
            print_snapshot(&tree, entry, name);
        const char *blob = name_in(entry, "blobs");
        *total += blob || S_ISREG(entry->own.st_mode) ? (double)entry->target.st_size : 0;
        unfinished += blob && strstr(blob, ".incomplete") ? (double)entry->target.st_size : 0;
    }
    if (unfinished > 0)
        print_row(size_text(unfinished).text, "-", name->repository, "  (a partial download)");
    return true;
}

Status list_command(int count, char **arguments, Error *error) {
    Syntax syntax = {"coppice list",
                     .epilogue = "Lists the models in the Hugging Face cache, which HF_HOME or "
                                 "HF_HUB_CACHE moves."};
    if (!command_parse(&syntax, count, arguments, error))
        return STATUS_USAGE;
    FilePath store = hub_cache_folder();
    AUTO(buffer_free) Buffer folders = {0};
    bool ok = file_list_folder(store.text, &folders) || errno == ENOENT;
    if (!ok)
        error_format(error, "can't read %s: %s", store.text, strerror(errno));
    double total = 0;
    print_row("SIZE", "REVISION", "MODEL", "");
    FOR_EACH_NAME(folder, &folders) {
        char owner[HUB_MAX_PATH];
        const char *rest = strncmp(folder, "models--", 8) == 0 ? strstr(folder + 8, "--") : NULL;
        if (!rest)
            continue;
        snprintf(owner, sizeof owner, "%.*s", (int)(rest - folder - 8), folder + 8);
        HubName name;
        if (hub_parse_name(file_path("%s/%s", owner, rest + 2).text, NULL, &name, &(Error){0}))
            ok &= print_repository(&name, &total, error);
    }
    fflush(stdout);
    fprintf(stderr, "%s in %s\n", size_text(total).text, store.text);
    return ok ? STATUS_OK : STATUS_FAILED;
}

/* `coppice remove` */

static void mark_snapshot(const Tree *tree, Entry *snapshot) {
    const char *commit = commit_of(snapshot);
    FilePath notes = file_path(".no_exist/%s", commit);
    snapshot->goes = true;
    EACH_ENTRY(entry, tree)
    entry->goes |= name_in(entry, snapshot->name) || name_in(entry, notes.text) ||
                   strcmp(entry->name, notes.text) == 0 || ref_to(tree, entry, commit);
}

/* A snapshot goes with its last model, and so do the mmproj and MTP files. */
static bool mark_gguf(const Tree *tree, Entry *snapshot, const char *tag, Error *error) {
    AUTO(buffer_free) Buffer before = {0}, after = {0};
    list_weights(tree, snapshot, &before);
    const char *first = gguf_choose(&before, tag, error);
    if (!first)
        return false;
    if (!gguf_fits_exactly(first, tag))
        return error_set(error, "the nearest is %.200s; give that name in full", first);
    EACH_ENTRY(entry, tree)
    entry->goes |= is_shard_of(name_in(entry, snapshot->name), first);
    if (!list_weights(tree, snapshot, &after) && gguf_count_models(&after) == 0)
        mark_snapshot(tree, snapshot);
    return true;
}

/* A blob goes if a snapshot's file that goes uses it, and none that stays. */
static void mark_blobs(const Tree *tree) {
    EACH_ENTRY(blob, tree) {
        if (!name_in(blob, "blobs"))
            continue;
        int uses[2] = {0};
        EACH_ENTRY(entry, tree)
        uses[entry->goes] +=
            name_in(entry, "snapshots") && is_same_file(&entry->target, &blob->target);
        blob->goes = uses[true] && !uses[false];
    }
}

/* With neither a tag nor a revision, or with no snapshot left, everything goes. */
static bool mark(const Tree *tree, const HubName *name, bool has_revision, Error *error) {
    AUTO_FREE char *commit = has_revision ? hub_cached_commit(name) : NULL;
    bool found = !has_revision && !*name->tag, any_stays = false;
    error_format(error, "it has not been downloaded at the revision '%s'", name->revision);
    EACH_ENTRY(entry, tree) {
        if (!commit_of(entry))
            continue;
        if (!has_revision || (commit && strcmp(commit, commit_of(entry)) == 0)) {
            if (!*name->tag)
                mark_snapshot(tree, entry);
            found |= !*name->tag || mark_gguf(tree, entry, name->tag, error);
        }
        any_stays |= !entry->goes;
    }
    mark_blobs(tree);
    EACH_ENTRY(entry, tree)
    entry->goes |= !any_stays;
    return found;
}

static bool check_no_download(const HubName *name, Error *error) {
    FilePath folder =
        file_path("%s/.locks/%s", hub_cache_folder().text, basename(name->folder.text));
    AUTO(buffer_free) Buffer locks = file_glob(folder.text, "*.lock");
    FOR_EACH_NAME(path, &locks) {
        AUTO(file_close) int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
        if (fd >= 0 && flock(fd, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK)
            return error_set(error, "it is being downloaded");
    }
    return true;
}

/* huggingface_hub may make a blob a link to CACHE/blobs/XX/HASH, which models share, and lists such
 * links in HASH.refs. This deletes a file there that none of them leads to any more. */
static bool sweep_shared_blob(const char *path, const struct stat *blob) {
    AUTO_FREE char *store = realpath(hub_cache_folder().text, NULL);
    FilePath shared = file_path("%s/blobs/", store ?: ""), refs = file_path("%s.refs", path);
    if (!store || strncmp(path, shared.text, strlen(shared.text)) != 0)
        return false;
    AUTO(file_close)
    int lock = open(file_path("%s.lock", path).text, O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
    AUTO(buffer_free) Buffer links = {0};
    if ((lock >= 0 && flock(lock, LOCK_EX | LOCK_NB) != 0) ||
        !file_read_text(refs.text, &links, &(Error){0}))
        return false;
    for (char *rest = links.data, *link; (link = strsep(&rest, "\r\n"));) {
        struct stat other;
        if (stat(file_path("%s/%s", store, link).text, &other) == 0 ? is_same_file(&other, blob)
                                                                    : errno != ENOENT)
            return false;
    }
    return unlink(path) == 0 && unlink(refs.text) == 0;
}

/* Deletes what the weight cache holds of the snapshots and GGUF files that go. */
static void remove_converted(const Tree *tree, double *freed) {
    EACH_ENTRY(entry, tree) {
        AUTO_FREE char *source = entry->goes && name_in(entry, "snapshots")
                                     ? realpath(path_of(tree, entry->name).text, NULL)
                                     : NULL;
        if (!source)
            continue;
        FilePath pattern = file_path("%s*.weights", weight_cache_prefix(source).text);
        AUTO(buffer_free) Buffer paths = file_glob(weight_cache_folder().text, pattern.text);
        FOR_EACH_NAME(path, &paths) {
            struct stat status;
            if (lstat(path, &status) == 0 && unlink(path) == 0)
                *freed += (double)status.st_size;
        }
    }
}

/* The blobs go last, so that a failure leaves no snapshot with links to nothing. */
static bool remove_marked(const Tree *tree, double *freed, Error *error) {
    remove_converted(tree, freed);
    for (int blobs = 0; blobs < 2; blobs++) {
        EACH_ENTRY(entry, tree) {
            if (!entry->goes || blobs != (strncmp(entry->name, "blobs", 5) == 0))
                continue;
            FilePath path = path_of(tree, entry->name);
            AUTO_FREE char *shared =
                blobs && S_ISLNK(entry->own.st_mode) ? realpath(path.text, NULL) : NULL;
            if (remove(path.text) != 0)
                return error_set(error, "%s: %s", path.text, strerror(errno));
            if (S_ISREG(entry->own.st_mode) ||
                (shared && sweep_shared_blob(shared, &entry->target)))
                *freed += (double)entry->target.st_size;
        }
    }
    rmdir(tree->folder.text); /* if that emptied it */
    return true;
}

static bool remove_model(const char *model, const char *revision, Error *error) {
    HubName name;
    struct stat folder;
    if (!hub_parse_name(model, revision, &name, error))
        return hub_parse_name(model, NULL, &name, &(Error){0})
                   ? false
                   : error_set(error, "it is no name that `coppice list` could show; "
                                      "files and folders of your own are never deleted");
    if (lstat(name.folder.text, &folder) != 0)
        return error_set(error, "%s: %s", hub_cache_folder().text,
                         errno == ENOENT ? "it is not there" : strerror(errno));
    if (!S_ISDIR(folder.st_mode))
        return error_set(error, "%s is a link, which may lead out of the cache", name.folder.text);
    AUTO(tree_free) Tree tree = {name.folder, NULL, 0};
    double freed = 0;
    if (!check_no_download(&name, error) || !tree_read(&tree, "", error) ||
        !mark(&tree, &name, revision != NULL, error) || !remove_marked(&tree, &freed, error))
        return false;
    printf("Removed %s, which freed %s\n", model, size_text(freed).text);
    return true;
}

Status remove_command(int count, char **arguments, Error *error) {
    const char *model = NULL, *revision = NULL;
    const Flag flags[] = {
        {"--revision", "NAME", "only this branch, tag or commit (default: all)", .text = &revision},
        {0},
    };
    Syntax syntax = {"coppice remove MODEL [options]", flags, .operand = &model,
                     .epilogue = "Deletes owner/name from the Hugging Face cache, or with "
                                 "owner/name:TAG one GGUF model of it."};
    if (!command_parse(&syntax, count, arguments, error))
        return STATUS_USAGE;
    if (!model)
        return usage_error(error, "name a model, as `coppice list` shows it");
    if (remove_model(model, revision, error))
        return STATUS_OK;
    error_prepend(error, "can't remove '%s'", model);
    return STATUS_FAILED;
}
