#include "peers.h"

#include <pb_encode.h>

#include "base/random.h"
#include "base/version.h"

void peers_init(Peers *peers, const Transport *transport, const Options *options) {
    *peers = (Peers){.transport = *transport,
                     .gateway = (uint32_t)random_entropy() | 1,
                     .wanted = {[ROLE_TOKENIZER] = 1,
                                [ROLE_CACHE] = 1,
                                [ROLE_PREFILL] = MAX(options->prefill_workers, 1),
                                [ROLE_DECODE] = MAX(options->decode_workers, 1)},
                     .patience_ms = options->hang_timeout * 1000};
}

void peers_free(Peers *peers) {
    for (Vocabulary *known = peers->known, *next; known; known = next) {
        next = known->next;
        free(known);
    }
}

void peers_expect(Peers *peers, ModelTask task) {
    peers->model.task = task;
    peers->wanted[ROLE_DECODE] = task == TASK_GENERATE ? MAX(peers->wanted[ROLE_DECODE], 1) : 0;
}

static Role last_role(const Peers *peers) {
    return peers->model.task == TASK_GENERATE ? ROLE_DECODE : ROLE_PREFILL;
}

/* By design, and so by no failure. */
static bool is_absent(const Peers *peers, Role role) {
    return residency_is_out(peers->residency) && role_holds_model(role);
}

const Member *peers_find(const Peers *peers, uint64_t peer) {
    for (int i = 0; i < peers->count; i++)
        if (peers->members[i].peer == peer)
            return &peers->members[i];
    return NULL;
}

static Member *find(Peers *peers, uint64_t peer) {
    return (Member *)peers_find(peers, peer);
}

const Member *peers_first(const Peers *peers, Role role) {
    const Member *best = NULL;
    for (const Member *member = peers->members; member < peers->members + peers->count; member++)
        if (member_serves(member, role) && (!best || member_fitness(member) > member_fitness(best)))
            best = member;
    return best;
}

int batch_places(const Peers *peers) {
    int places = 0;
    for (int i = 0; i < peers->count; i++)
        if (member_gets_work(peers, &peers->members[i], ROLE_DECODE))
            places += peers->members[i].hello.max_batch;
    return places;
}

bool peers_send(const Peers *peers, uint64_t peer, const Envelope *envelope, Span payload) {
    const Transport *transport = &peers->transport;
    return transport->send(transport->context, peer, envelope, payload.data, payload.length);
}

/* Departures */

static void log_departure(const Peers *peers, const Member *member, const Holder *holder) {
    const char *role = role_name(holder->role);
    if (holder->presence == PRESENCE_STOPPED || member->state == MEMBER_DISMISSED) {
        log_debug("the %s service (pid %d) has stopped", role, member->hello.pid);
        return;
    }
    bool is_known = holder->record.pid; /* unless a successor has taken over its file */
    log_warning("the %s service (pid %d) %s", role, member->hello.pid,
                holder->record.note.faulted ? "has died of a fault"
                : is_known                  ? "was killed"
                                            : "is gone");
    Holder victim = *holder;
    victim.record.pid = member->hello.pid;
    if (!holder->record.note.faulted)
        peers->transport.note_kill(peers->transport.context, &victim);
}

static void note_silence(Member *member, bool is_silent) {
    if (is_silent != member->is_silent)
        log_write(is_silent ? LOG_WARNING : LOG_INFO, "the %s service (pid %d) is %s",
                  role_name(member->hello.role), member->hello.pid,
                  is_silent ? "silent" : "back at work");
    member->is_silent = is_silent;
}

static void sweep(Peers *peers) {
    const Transport *transport = &peers->transport;
    int kept = 0;
    bool cache_died = false;
    for (int i = 0; i < peers->count; i++) {
        Member *member = &peers->members[i];
        Role role = member->hello.role;
        Holder holder = transport->look(transport->context, role, member->peer);
        if (holder_is_alive(&holder)) {
            note_silence(member, holder.presence == PRESENCE_SILENT);
            peers->members[kept++] = *member;
            continue;
        }
        log_departure(peers, member, &holder);
        if (is_absent(peers, role))
            continue;
        cache_died |= role == ROLE_CACHE && member->state != MEMBER_JOINING;
        /* One that left others to do its work was scaled away, or is replaced already. */
        peers->vacancies[role] += member->state == MEMBER_ACTIVE ||
                                  (member->state != MEMBER_JOINING && !peers_first(peers, role));
    }
    peers->count = kept;
    /* They have mapped memory that a new cache's leases don't describe. */
    for (int i = 0; i < peers->count && cache_died; i++)
        if (role_is_worker(peers->members[i].hello.role) && !peers->members[i].refusal)
            peers->members[i].refusal = "its cache is gone";
}

/* What an earlier gateway left */

static bool send_abandon(const Peers *peers, const Member *member) {
    return peers_send(
        peers, member->peer,
        &(Envelope){.which_body = Envelope_abandon_tag, .abandon.keep = peers->gateway}, (Span){0});
}

/* By the locks, as a worker that is paused has not joined. */
static bool have_workers_abandoned(const Peers *peers) {
    int count;
    AUTO_FREE Holder *holders = peers->transport.list(peers->transport.context, &count);
    bool have = count >= 0;
    for (int i = 0; i < count; i++) {
        const Member *member = peers_find(peers, holders[i].record.boot_id);
        if (role_is_worker(holders[i].role))
            have &= member && (member->has_abandoned || member->refusal);
    }
    return have;
}

static void free_old_leases(Peers *peers) {
    Member *cache = (Member *)peers_first(peers, ROLE_CACHE);
    if (cache && !cache->has_abandoned && have_workers_abandoned(peers))
        cache->has_abandoned = send_abandon(peers, cache);
}

void peers_note_abandon(Peers *peers, uint64_t peer, const Abandon *echo) {
    Member *member = find(peers, peer);
    if (member && echo->keep == peers->gateway)
        member->has_abandoned = true;
    free_old_leases(peers);
}

/* Readiness */

static int count_at_work(const Peers *peers, Role role) {
    int count = 0;
    for (int i = 0; i < peers->count; i++)
        count += member_serves(&peers->members[i], role) && !peers->members[i].is_silent;
    return count;
}

static void note_readiness(Peers *peers) {
    bool is_open = true, is_whole = true;
    for (Role role = ROLE_TOKENIZER; role <= last_role(peers); role++) {
        is_open &= count_at_work(peers, role) > 0;
        is_whole &= count_at_work(peers, role) >= peers->wanted[role];
        if (peers_first(peers, role))
            peers->missing_ms[role] = 0;
    }
    peers->has_opened |= is_open;
    peers->has_been_whole |= is_whole;
    bool follows_count = peers->has_been_whole && peers->residency == RESIDENCY_LOADED;
    for (Role role = ROLE_PREFILL; role <= last_role(peers) && follows_count; role++) {
        int wanted = peers->vacancies[role];
        for (const Member *member = peers->members; member < peers->members + peers->count;
             member++)
            wanted += member_serves(member, role) && !member->hello.leaving;
        peers->wanted[role] = MAX(wanted, 1);
    }
}

/* It takes as long as the model needs, and the cache's own watchdog ends a load that hangs. */
static bool is_cache_loading(const Peers *peers) {
    if (peers_first(peers, ROLE_CACHE))
        return false;
    int count;
    AUTO_FREE Holder *holders = peers->transport.list(peers->transport.context, &count);
    for (int i = 0; i < count; i++)
        if (holders[i].role == ROLE_CACHE && holders[i].record.phase == PHASE_STARTING)
            return true;
    return false;
}

void peers_check(Peers *peers) {
    sweep(peers);
    free_old_leases(peers);
    bool is_loading = is_cache_loading(peers);
    for (Role role = ROLE_TOKENIZER; role <= last_role(peers); role++)
        if (!is_loading && !is_absent(peers, role) && !peers_has_given_up(peers, role))
            peers->missing_ms[role] += CHECK_MS;
    note_readiness(peers);
}

bool peers_has_given_up(const Peers *peers, Role role) {
    return peers->missing_ms[role] > peers->patience_ms;
}

bool peers_is_ready(const Peers *peers, bool whole, Fault *fault) {
    if (peers->draining)
        return fault_set(fault, FAULT_UNAVAILABLE, "The server is shutting down.");
    AUTO(buffer_free) Buffer missing = {0};
    for (Role role = ROLE_TOKENIZER; role <= last_role(peers); role++) {
        int needed = whole && !peers->has_been_whole ? peers->wanted[role] : 1;
        bool is_awaited =
            !whole || (peers->residency != RESIDENCY_LOADED && role_holds_model(role));
        bool is_missing = is_awaited && peers->has_opened ? peers_has_given_up(peers, role)
                                                          : count_at_work(peers, role) < needed;
        if (is_missing)
            buffer_printf(&missing, "%s%s", missing.length ? ", " : "", role_name(role));
    }
    return !missing.length ||
           fault_set(fault, FAULT_UNAVAILABLE, "The server is not ready. It is waiting for: %s.",
                     missing.data);
}

void peers_set_residency(Peers *peers, Residency residency) {
    peers->residency = residency;
    if (residency != RESIDENCY_UNLOADING)
        return;
    peers->has_been_whole |= peers->has_opened;
    for (Role role = ROLE_CACHE; role <= ROLE_DECODE; role++)
        peers->missing_ms[role] = peers->vacancies[role] = 0;
    for (Member *member = peers->members; member < peers->members + peers->count; member++)
        if (role_holds_model(member->hello.role))
            member->state = MEMBER_DISMISSED;
}

bool peers_has_settled(const Peers *peers) {
    bool has = true;
    for (Role role = ROLE_TOKENIZER; role <= last_role(peers); role++)
        has &= count_at_work(peers, role) > 0 || peers_has_given_up(peers, role);
    return has;
}

bool peers_are_gathering(const Peers *peers) {
    bool are = !peers->has_been_whole;
    for (Role role = ROLE_TOKENIZER; role <= last_role(peers); role++)
        are &= !peers_has_given_up(peers, role);
    return are;
}

/* Arrivals */

/* It exits with that error. */
static void refuse(const Peers *peers, Member *member, const char *refusal, const Error *error) {
    member->refusal = refusal;
    log_error("refused the %s service (pid %d): %s", role_name(member->hello.role),
              member->hello.pid, error->text);
    Envelope envelope = {.which_body = Envelope_failure_tag};
    snprintf(envelope.failure.text, sizeof envelope.failure.text, "%s", error->text);
    peers_send(peers, member->peer, &envelope, (Span){0});
}

static void activate(Peers *peers, Member *member) {
    const Hello *hello = &member->hello;
    member->state = is_absent(peers, hello->role) ? MEMBER_DISMISSED : MEMBER_ACTIVE;
    if (hello->role == ROLE_CACHE) {
        peers->model = hello->model;
        peers_expect(peers, hello->model.task);
    }
    if (peers->vacancies[hello->role] > 0) {
        peers->vacancies[hello->role]--;
        peers->restarts[hello->role]++;
    }
    log_write(peers->has_opened && peers->residency == RESIDENCY_LOADED ? LOG_INFO : LOG_DEBUG,
              "the %s service (pid %d) has joined", role_name(hello->role), hello->pid);
}

static Member *admit(Peers *peers, uint64_t peer, const Hello *hello) {
    const Transport *transport = &peers->transport;
    sweep(peers); /* it may be here in place of another */
    Holder holder = transport->look(transport->context, hello->role, peer);
    /* A Hello can outlive its sender. */
    if (peers->count == MAX_MEMBERS || hello->role > _Role_MAX || !holder_is_alive(&holder))
        return NULL;
    Member *member = &peers->members[peers->count++];
    *member = (Member){.peer = peer, .hello = *hello};
    if (strcmp(hello->version, coppice_version) != 0 || strcmp(hello->build, coppice_build) != 0) {
        Error error;
        error_format(&error, "it is %s%s of version %s, and the gateway is build %s of version %s",
                     *hello->build ? "build " : "an older build", hello->build, hello->version,
                     coppice_build, coppice_version);
        refuse(peers, member, "it is of another build", &error);
    } else if (hello->role != ROLE_TOKENIZER) {
        activate(peers, member);
    }
    return member;
}

/* Vocabularies */

static Span table_of(const Vocabulary *vocabulary) {
    return (Span){(const char *)vocabulary->offsets, vocabulary->table_bytes};
}

static void share_vocabulary(Peers *peers) {
    const Vocabulary *vocabulary = peers->latest;
    for (Member *member = peers->members; member < peers->members + peers->count; member++) {
        if (!vocabulary || !member_serves(member, ROLE_DECODE) || member->has_vocabulary)
            continue;
        Envelope envelope = {.which_body = Envelope_vocabulary_tag, .vocabulary = vocabulary->info};
        member->has_vocabulary = peers_send(peers, member->peer, &envelope, table_of(vocabulary));
    }
}

/* As it is sent, since the struct has padding and unused items. */
static Span encode_info(const VocabularyInfo *info, uint8_t bytes[VocabularyInfo_size]) {
    pb_ostream_t stream = pb_ostream_from_buffer(bytes, VocabularyInfo_size);
    REQUIRE(pb_encode(&stream, VocabularyInfo_fields, info));
    return (Span){(const char *)bytes, stream.bytes_written};
}

static const Vocabulary *keep_vocabulary(Peers *peers, const VocabularyInfo *info, Span table,
                                         Error *error) {
    uint8_t ours[VocabularyInfo_size], theirs[VocabularyInfo_size];
    Vocabulary *known = peers->known;
    while (known && !spans_equal(encode_info(&known->info, ours), encode_info(info, theirs)))
        known = known->next;
    if (!known && (known = vocabulary_new(info, table, error))) {
        known->next = peers->known;
        peers->known = known;
    }
    return known;
}

bool peers_learn(Peers *peers, uint64_t peer, const VocabularyInfo *info, Span table) {
    Member *member = find(peers, peer);
    if (!member || member->refusal || member->state != MEMBER_JOINING)
        return false;
    Error error = {"its tokens are not those that the server began with; stop the server and start "
                   "it again"};
    if (peers->latest && !spans_equal(table, table_of(peers->latest))) {
        refuse(peers, member, "it has other tokens", &error);
        return false;
    }
    member->vocabulary = keep_vocabulary(peers, info, table, &error);
    if (!member->vocabulary) {
        log_error("%s", error.text);
        return false;
    }
    peers->latest = member->vocabulary;
    activate(peers, member);
    peers_send(peers, peer, &(Envelope){.which_body = Envelope_welcome_tag}, (Span){0});
    share_vocabulary(peers);
    note_readiness(peers);
    return true;
}

const Vocabulary *peers_vocabulary(const Peers *peers) {
    const Member *tokenizer = peers_first(peers, ROLE_TOKENIZER);
    return tokenizer ? tokenizer->vocabulary : peers->latest;
}

/* Hellos */

bool peers_hear(Peers *peers, uint64_t peer, const Hello *hello) {
    Member *member = find(peers, peer);
    bool is_news = !member || member->hello.leaving != hello->leaving;
    if (!member && !(member = admit(peers, peer, hello)))
        return false;
    member->hello = *hello;
    if (role_is_worker(hello->role) && !member->refusal && !member->has_abandoned)
        send_abandon(peers, member);
    if (member->state == MEMBER_JOINING && !member->refusal)
        peers_send(peers, member->peer, &(Envelope){.which_body = Envelope_ask_vocabulary_tag},
                   (Span){0});
    share_vocabulary(peers);
    note_readiness(peers);
    return is_news;
}

Capabilities peers_capabilities(const Peers *peers) {
    const VocabularyInfo *info = &peers_vocabulary(peers)->info;
    Capabilities model = {.takes_images = peers->model.image_processor.size > 0,
                          .context = peers->model.context,
                          .vocab_limit = MIN(info->count, peers->model.vocab_size),
                          .takes_tools = info->call_format != CALL_FORMAT_NONE,
                          .defaults = &info->defaults,
                          .call_format = info->call_format,
                          .width = peers->model.width,
                          .normalized = peers->model.normalized,
                          .vocabulary = info,
                          .token_table = peers_vocabulary(peers)->offsets};
    memcpy(model.no_images, peers->model.no_images, sizeof model.no_images);
    return model;
}
