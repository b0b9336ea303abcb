/* The services that have joined, and what they have said of the model. */
#pragma once

#include "answer.h"
#include "service/liveness.h"

enum { MAX_MEMBERS = 8 * MAX_WORKERS };
enum { CHECK_MS = 100 }; /* between calls of peers_check(), which are the peers' clock */

/* How the peers and the scheduler reach the other processes. */
typedef struct {
    bool (*send)(void *context, uint64_t peer, const Envelope *envelope, const void *payload,
                 size_t bytes);
    Holder (*look)(void *context, Role role, uint64_t peer); /* as locks_look() */
    Holder *(*list)(void *context, int *count);              /* as locks_list() */
    void (*note_kill)(void *context, const Holder *victim);
    void *context;
} Transport;

/* A service whose Hello says `leaving` goes through the last three. */
typedef enum {
    MEMBER_JOINING,  /* it is refused, or is a tokenizer that has yet to send its vocabulary */
    MEMBER_ACTIVE,   /* requests may need it */
    MEMBER_DRAINING, /* it gets no new work, and hands over what it has */
    MEMBER_DISMISSED,
} MemberState;

typedef struct {
    uint64_t peer; /* its boot id */
    Hello hello;
    const char *refusal; /* why it gets no work, or NULL */
    bool has_vocabulary; /* a decode worker needs it for constraints */
    bool is_silent;      /* it holds its lock, but its pulse has stopped */
    bool has_abandoned;  /* whatever it held for an earlier gateway */
    MemberState state;
    const Vocabulary *vocabulary; /* a tokenizer's, with what its template implies */
    uint64_t leaves_before;       /* the serial of the first request that it need not stay for */
    uint64_t hold;                /* as a worker was last told */
} Member;

/* Without --idle-unload a model always counts as loaded. See loading.c. */
typedef enum {
    RESIDENCY_LOADED,
    RESIDENCY_LOADING,
    RESIDENCY_UNLOADING,
    RESIDENCY_UNLOADED,
} Residency;

static inline bool residency_is_out(Residency residency) {
    return residency == RESIDENCY_UNLOADING || residency == RESIDENCY_UNLOADED;
}

typedef struct {
    Transport transport;
    uint32_t gateway;            /* the high half of this gateway's request numbers */
    int wanted[_Role_ARRAYSIZE]; /* by the options, and once whole by those that come and go */
    Member members[MAX_MEMBERS]; /* in the order that they joined */
    int count;
    int restarts[_Role_ARRAYSIZE]; /* services that joined in place of one that had gone */
    int resumes;                   /* requests that went on after a service's death or silence */
    int preemptions;               /* of a batch slot or a lease, for a more urgent request */
    bool draining;                 /* the server takes no new requests */
    ModelInfo model;               /* from the latest cache */
    Residency residency;
    bool has_opened; /* there has been a service of each role */

    /* Private. */
    Vocabulary *known; /* one for each VocabularyInfo that differs, all with the same table */
    const Vocabulary *latest; /* the last to be sent */
    int vacancies[_Role_ARRAYSIZE], missing_ms[_Role_ARRAYSIZE], patience_ms;
    bool has_been_whole; /* there have been all the services that were wanted */
} Peers;

void peers_init(Peers *peers, const Transport *transport, const Options *options);
void peers_free(Peers *peers);

/* What the model is for, by its files. A cache has the last word. */
void peers_expect(Peers *peers, ModelTask task);

/* While a model is out, its cache and workers get no work, and are not missed. */
void peers_set_residency(Peers *peers, Residency residency);

/* Whether each role is at work, or has been given up. */
bool peers_has_settled(const Peers *peers);

/* Whether the wanted services have yet to be there all at once, and none has been given up. */
bool peers_are_gathering(const Peers *peers);

/* True if the service is new, or has begun to leave. */
bool peers_hear(Peers *peers, uint64_t peer, const Hello *hello);

/* Takes a tokenizer's VocabularyInfo. True if that has thereby joined. It may have a new template,
 * but is refused for another table of tokens, which replies and decode workers are reading. */
bool peers_learn(Peers *peers, uint64_t peer, const VocabularyInfo *info, Span table);

/* That of the tokenizer which gets new work, or else of the last one. NULL before the first. It
 * lasts as long as the peers. */
const Vocabulary *peers_vocabulary(const Peers *peers);

/* Takes a worker's echo. Once every worker's is in, the cache is sent Abandon too. */
void peers_note_abandon(Peers *peers, uint64_t peer, const Abandon *echo);

/* Forgets the services that have gone, and notes those that are silent. */
void peers_check(Peers *peers);

/* False if it can't be reached. */
bool peers_send(const Peers *peers, uint64_t peer, const Envelope *envelope, Span payload);

/* These are NULL when there is none, and valid until the next check or Hello. */
const Member *peers_find(const Peers *peers, uint64_t peer);
const Member *peers_first(const Peers *peers, Role role); /* of the fittest */

static inline bool member_serves(const Member *member, Role role) {
    return member->hello.role == role && !member->refusal && member->state == MEMBER_ACTIVE;
}

/* Work goes only to the fittest of a role. */
typedef enum { FITNESS_SILENT, FITNESS_LEAVING, FITNESS_FULL } Fitness;

static inline Fitness member_fitness(const Member *member) {
    return member->is_silent       ? FITNESS_SILENT
           : member->hello.leaving ? FITNESS_LEAVING
                                   : FITNESS_FULL;
}

/* Whether it is among the fittest of that role. */
static inline bool member_gets_work(const Peers *peers, const Member *member, Role role) {
    return member_serves(member, role) &&
           member_fitness(member) == member_fitness(peers_first(peers, role));
}

/* Of the decode workers that get work. */
int batch_places(const Peers *peers);

/* Whether a role has been missing for --hang-timeout, not counting a cache's loading. */
bool peers_has_given_up(const Peers *peers, Role role);

/* Whether a request can be taken, if only to wait for a service that is restarting; or with
 * `whole`, whether one of each role is at work, and at first all that are wanted. The fault names
 * what is missing. */
bool peers_is_ready(const Peers *peers, bool whole, Fault *fault);

/* Once ready. */
Capabilities peers_capabilities(const Peers *peers);
