/* Whether the services of a run folder are of one build, and serve one model. */
#include <fcntl.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/version.h"
#include "checkpoint/gguf.h"
#include "checkpoint/hub_cache.h"
#include "service/service.h"

/* The fingerprint */

enum { SAMPLES = 16, SAMPLE_BYTES = 4096 };

/* Spread over the file, which tells two fine-tunes apart without reading gigabytes. */
static uint64_t add_samples(uint64_t digest, const char *path) {
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return digest;
    struct stat status;
    off_t size = fstat(fd, &status) == 0 ? status.st_size : 0;
    for (int i = 0; i < SAMPLES; i++) {
        char sample[SAMPLE_BYTES];
        ssize_t bytes = pread(fd, sample, sizeof sample, size / SAMPLES * i);
        digest = XXH3_64bits_withSeed(sample, (size_t)MAX(bytes, 0), digest);
    }
    close(fd);
    return digest;
}

static uint64_t weights_in_folder(const char *folder) {
    AUTO(buffer_free) Buffer paths = file_glob(folder, "*.safetensors");
    uint64_t digest = 0;
    FOR_EACH_NAME(path, &paths)
        digest = add_samples(digest, path);
    return digest;
}

static uint64_t vocabulary_in_folder(const char *folder) {
    AUTO(buffer_free) Buffer text = {0};
    bool is_read = file_read_text(file_path("%s/tokenizer.json", folder).text, &text, &(Error){0});
    return is_read ? XXH3_64bits(text.data, text.length) : 0;
}

static uint64_t vocabulary_in_gguf(const char *path) {
    AUTO(gguf_free) GgufMetadata metadata = {0};
    if (!gguf_read_metadata(path, &metadata, &(Error){0}))
        return 0;
    GgufArray tokens = gguf_array(&metadata, "tokenizer.ggml.tokens");
    uint64_t digest = 0;
    const char *text;
    for (size_t length; gguf_next_text(&tokens, &text, &length);)
        digest = XXH3_64bits_withSeed(text, length, digest);
    return digest;
}

Identity identity_take(Role role, const Options *options) {
    Identity identity = {0};
    snprintf(identity.build, sizeof identity.build, "%s", coppice_build);
    snprintf(identity.model, sizeof identity.model, "%s", options->model);
    identity.name = XXH3_64bits_withSeed(options->revision, strlen(options->revision),
                                         XXH3_64bits(options->model, strlen(options->model)));

    AUTO_FREE char *path = checkpoint_locate(options->model, options->revision, &(Error){0});
    if (!path)
        return identity;
    bool is_folder = file_is_folder(path);
    identity.weights = is_folder ? weights_in_folder(path) : add_samples(0, path);
    if (role == ROLE_TOKENIZER || role == ROLE_CACHE)
        identity.vocabulary = is_folder ? vocabulary_in_folder(path) : vocabulary_in_gguf(path);
    return identity;
}

/* Comparing */

/* The same weights may have two paths, as in two containers. And the files behind one name may be
 * replaced or removed while a server runs, which matters only if the ids then mean other tokens. */
static bool check_model(const Identity *ours, const Identity *theirs, Error *error) {
    if (ours->weights && ours->weights == theirs->weights)
        return true;
    if (ours->name != theirs->name)
        return error_set(error,
                         "has another model, %.*s; give every service the same --model and "
                         "--revision",
                         (int)sizeof theirs->model, theirs->model);
    return !ours->vocabulary || !theirs->vocabulary || ours->vocabulary == theirs->vocabulary ||
           error_set(error,
                     "has another model: %s has other weights and tokens now than when that "
                     "service started; stop the server and start it again",
                     ours->model);
}

/* A worker or a tokenizer of another build gets no work from the gateway, and must not keep out
 * those that would. */
static bool check_holder(const Identity *ours, const Holder *holder, Error *error) {
    const Identity *theirs = &holder->record.identity;
    if (strncmp(ours->build, theirs->build, sizeof ours->build) == 0)
        return check_model(ours, theirs, error);
    return !role_is_single(holder->role) ||
           error_set(error,
                     "is of another build (%.*s, and this is %s); stop the server and start it "
                     "again",
                     (int)sizeof theirs->build, *theirs->build ? theirs->build : "an older one",
                     ours->build);
}

/* A record without a pulse may be that of a dead holder, whose successor has only just locked it.
 */
static bool is_established(const Holder *holder) {
    return holder->presence == PRESENCE_LIVE && holder->record.boot_id &&
           (role_is_single(holder->role) || holder->record.phase != PHASE_STARTING);
}

bool identity_check(const Identity *identity, const char *run_dir, Error *error) {
    int count;
    AUTO_FREE Holder *holders = locks_list(run_dir, &count);
    for (int i = 0; i < count; i++) {
        Error cause;
        if (is_established(&holders[i]) && !check_holder(identity, &holders[i], &cause))
            return error_set(error, "the %s service (pid %d) %s", role_name(holders[i].role),
                             holders[i].record.pid, cause.text);
    }
    return true;
}
