#include "grammar/automaton.h"

#include <string.h>
#include <utf8proc.h>

#include "base/memory.h"

/* Deterministic */

const Dfa dfa_anything = {&(const DfaState){0, true}, &(const DfaEdge){LAST_CODE_POINT, 0}, 1, 1};

uint32_t dfa_read_character(const char *text, size_t length, size_t *at) {
    int32_t code_point;
    ssize_t bytes =
        utf8proc_iterate((const uint8_t *)text + *at, (ssize_t)(length - *at), &code_point);
    *at += (size_t)MAX(bytes, 1);
    return bytes > 0 ? (uint32_t)code_point : 0xFFFD;
}

const DfaEdge *dfa_edge(const Dfa *dfa, uint32_t state, uint32_t code_point) {
    uint32_t low = dfa->states[state].first_edge;
    uint32_t high =
        (state + 1 < dfa->state_count ? dfa->states[state + 1].first_edge : dfa->edge_count) - 1;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (dfa->edges[middle].last < code_point)
            low = middle + 1;
        else
            high = middle;
    }
    return &dfa->edges[low];
}

bool dfa_matches(const Dfa *dfa, const char *text, size_t length) {
    uint32_t state = 0;
    for (size_t at = 0; at < length;)
        state = dfa_edge(dfa, state, dfa_read_character(text, length, &at))->to;
    return dfa->states[state].accepts;
}

/* Every state can be reached. */
bool dfa_is_empty(const Dfa *dfa) {
    uint32_t state = 0;
    while (state < dfa->state_count && !dfa->states[state].accepts)
        state++;
    return state == dfa->state_count;
}

/* For making one: add each state in turn, and then its edges in order. */
typedef struct {
    Buffer states, edges;
} DfaDraft;

static void dfa_add_state(DfaDraft *draft, bool accepts) {
    DfaState state = {(uint32_t)(draft->edges.length / sizeof(DfaEdge)), accepts};
    buffer_add(&draft->states, &state, sizeof state);
}

static void dfa_add_edge(DfaDraft *draft, uint32_t last, uint32_t to) {
    DfaEdge *previous =
        draft->edges.length ? (DfaEdge *)(draft->edges.data + draft->edges.length) - 1 : NULL;
    if (previous && previous->last < last && previous->to == to)
        previous->last = last;
    else
        buffer_add(&draft->edges, &(DfaEdge){last, to}, sizeof(DfaEdge));
}

static const Dfa *dfa_finish(Store *store, DfaDraft *draft) {
    Dfa *dfa = NULL;
    if (store_spend(store, 0)) {
        dfa = store_new(store, 1, sizeof *dfa);
        *dfa = (Dfa){store_copy(store, draft->states.data, draft->states.length),
                     store_copy(store, draft->edges.data, draft->edges.length),
                     (uint32_t)(draft->states.length / sizeof(DfaState)),
                     (uint32_t)(draft->edges.length / sizeof(DfaEdge))};
    }
    buffer_free(&draft->states);
    buffer_free(&draft->edges);
    return dfa;
}

/* Whether the state gives this verdict, and is never left. */
static bool dfa_is_settled(const Dfa *dfa, uint32_t state, bool verdict) {
    const DfaEdge *edge = &dfa->edges[dfa->states[state].first_edge];
    return edge->last == LAST_CODE_POINT && edge->to == state &&
           dfa->states[state].accepts == verdict;
}

/* The strings of `a` of which b's verdict is `in_b`. */
static const Dfa *intersect(Store *store, const Dfa *a, const Dfa *b, bool in_b) {
    if (!a || !b)
        return NULL;
    void **memo = store_memo(store, in_b ? '&' : '-', (const Dfa *[]){a, b}, 2 * sizeof(Dfa *));
    if (*memo)
        return *memo;
    DfaDraft draft = {0};
    AUTO(pool_free) InternPool pairs = {0};
    uint32_t pair[2] = {0, 0}, dead = 0; /* the first pair that can't be accepted stands for all */
    pool_add(&pairs, pair, sizeof pair);
    for (uint32_t id = 1; id <= pairs.count && store_spend(store, 4); id++) {
        memcpy(pair, pool_bytes(&pairs, id), sizeof pair);
        dfa_add_state(&draft, a->states[pair[0]].accepts && b->states[pair[1]].accepts == in_b);
        const DfaEdge *x = dfa_edge(a, pair[0], 0), *y = dfa_edge(b, pair[1], 0);
        for (uint32_t last = 0; last < LAST_CODE_POINT && store_spend(store, 2);) {
            last = MIN(x->last, y->last);
            bool dies = dfa_is_settled(a, x->to, false) || dfa_is_settled(b, y->to, !in_b);
            uint32_t to =
                dies && dead ? dead : pool_add(&pairs, (uint32_t[]){x->to, y->to}, sizeof pair);
            dead = dies ? to : dead;
            dfa_add_edge(&draft, last, to - 1);
            x += x->last == last;
            y += y->last == last;
        }
    }
    return *memo = (void *)dfa_finish(store, &draft);
}

const Dfa *dfa_both(Store *store, const Dfa *a, const Dfa *b) {
    return a == &dfa_anything ? b : b == &dfa_anything ? a : intersect(store, a, b, true);
}

const Dfa *dfa_without(Store *store, const Dfa *a, const Dfa *b) {
    return intersect(store, a, b, false);
}

/* Nondeterministic automata, the step between a term and its Dfa. One is built from its end
 * backwards: each function adds nodes that lead to `next`, and gives the first one's number. */

typedef enum { MATCH, CHARACTER, EITHER, AT_START, AT_END } NfaKind;

typedef struct {
    NfaKind kind;
    uint32_t next, other;
    uint32_t visit; /* the last closure that came here */
    const CodeRange *ranges;
    size_t range_count;
} NfaNode;

typedef struct {
    Store *store;
    Buffer nodes;
    uint32_t closures; /* so far, to tell which nodes the latest has visited */
} Nfa;

enum { NFA_MATCH = 0 }; /* the node that accepts, whatever follows */

static NfaNode *node_at(const Nfa *nfa, int64_t number) {
    return (NfaNode *)nfa->nodes.data + number;
}

static uint32_t add_node(Nfa *nfa, NfaNode node) {
    store_spend(nfa->store, sizeof node / 8);
    buffer_add(&nfa->nodes, &node, sizeof node);
    return (uint32_t)(nfa->nodes.length / sizeof node - 1);
}

static uint32_t nfa_character(Nfa *nfa, const CodeRange *ranges, size_t count, uint32_t next) {
    return add_node(nfa, (NfaNode){CHARACTER, next, .ranges = ranges, .range_count = count});
}

static uint32_t nfa_either(Nfa *nfa, uint32_t next, uint32_t other) {
    return add_node(nfa, (NfaNode){EITHER, next, .other = other});
}

/* Changes where a node leads, which closes a loop. */
static void nfa_redirect(Nfa *nfa, uint32_t node, uint32_t next) {
    node_at(nfa, node)->next = next;
}

/* Adds nodes that match the strings of `dfa`, up to the text's end. */
static uint32_t nfa_embed(Nfa *nfa, const Dfa *dfa) {
    uint32_t none = nfa_character(nfa, NULL, 0, NFA_MATCH),
             end = add_node(nfa, (NfaNode){AT_END, .next = NFA_MATCH});
    if (!dfa)
        return none;
    uint32_t first_state = end + 1;
    for (uint32_t state = 0; state < dfa->state_count; state++)
        nfa_either(nfa, none, dfa->states[state].accepts ? end : none);
    CodeRange *range = store_new(nfa->store, dfa->edge_count, sizeof *range);
    for (uint32_t state = 0; state < dfa->state_count && store_spend(nfa->store, 1); state++) {
        const DfaEdge *edge = dfa_edge(dfa, state, 0);
        uint32_t ways = none;
        for (uint32_t first = 0; first <= LAST_CODE_POINT; first = edge++->last + 1) {
            *range = (CodeRange){first, edge->last};
            if (!dfa_is_settled(dfa, edge->to, false))
                ways =
                    nfa_either(nfa, ways, nfa_character(nfa, range++, 1, first_state + edge->to));
        }
        nfa_redirect(nfa, first_state + state, ways);
    }
    return first_state;
}

/* The subset construction. */
typedef struct {
    Nfa *nfa;
    InternPool sets; /* of nodes; one for each state of the Dfa */
    IdList members, pending, reached;
} Subsets;

static int compare_ids(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

/* Moves from `pending` to `reached` without reading. True if that matches. */
static bool close_over(Subsets *subsets, bool at_start, bool at_end) {
    IdList *pending = &subsets->pending, *reached = &subsets->reached;
    reached->count = 0;
    uint32_t visit = ++subsets->nfa->closures;
    while (pending->count) {
        int32_t number = pending->ids[--pending->count];
        NfaNode *node = node_at(subsets->nfa, number);
        store_spend(subsets->nfa->store, 1);
        if (node->visit == visit)
            continue;
        node->visit = visit;
        if (node->kind == MATCH) {
            pending->count = reached->count = 0;
            ids_push(reached, NFA_MATCH);
            return true;
        }
        if (node->kind == EITHER)
            ids_push(pending, (int32_t)node->other);
        if (node->kind == CHARACTER || (node->kind == AT_END && !at_end))
            ids_push(reached, number);
        else if (node->kind != AT_START || at_start)
            ids_push(pending, (int32_t)node->next);
    }
    return false;
}

static uint32_t state_of_pending(Subsets *subsets, bool at_start) {
    IdList *reached = &subsets->reached;
    close_over(subsets, at_start, false);
    if (reached->count > 1)
        qsort(reached->ids, reached->count, sizeof(int32_t), compare_ids);
    return pool_add(&subsets->sets, reached->ids, reached->count * sizeof(int32_t)) - 1;
}

size_t ranges_seek(const CodeRange *ranges, size_t count, uint32_t code_point) {
    size_t low = 0;
    while (low < count) {
        size_t middle = (low + count) / 2;
        if (ranges[middle].last < code_point)
            low = middle + 1;
        else
            count = middle;
    }
    return low;
}

/* Makes pending where `first` leads. Gives the last code point that is sure to lead there too. */
static uint32_t follow(Subsets *subsets, uint32_t first) {
    uint32_t last = LAST_CODE_POINT;
    for (size_t i = 0; i < subsets->members.count; i++) {
        const NfaNode *node = node_at(subsets->nfa, subsets->members.ids[i]);
        bool takes = node->kind == MATCH;
        store_spend(subsets->nfa->store, 1);
        size_t at = ranges_seek(node->ranges, node->range_count, first);
        if (at < node->range_count) {
            takes = node->ranges[at].first <= first;
            last = MIN(last, takes ? node->ranges[at].last : node->ranges[at].first - 1);
        }
        if (takes)
            ids_push(&subsets->pending, (int32_t)node->next);
    }
    return last;
}

/* The strings that match from the node `start` on. No loop from there may still be open. */
static const Dfa *nfa_determinize(Nfa *nfa, uint32_t start) {
    Subsets subsets = {.nfa = nfa};
    DfaDraft draft = {0};
    ids_push(&subsets.pending, (int32_t)start);
    state_of_pending(&subsets, true);
    for (uint32_t id = 1; id <= subsets.sets.count && store_spend(nfa->store, 4); id++) {
        size_t count = pool_length(&subsets.sets, id) / sizeof(int32_t);
        subsets.members.count = 0;
        if (count) {
            ids_add(&subsets.members, pool_bytes(&subsets.sets, id), count);
            ids_add(&subsets.pending, subsets.members.ids, count);
        }
        dfa_add_state(&draft, close_over(&subsets, false, true));
        for (uint32_t first = 0; first <= LAST_CODE_POINT && store_spend(nfa->store, 2);) {
            uint32_t last = follow(&subsets, first);
            dfa_add_edge(&draft, last, state_of_pending(&subsets, false));
            first = last + 1;
        }
    }
    pool_free(&subsets.sets);
    ids_free(&subsets.members);
    ids_free(&subsets.pending);
    ids_free(&subsets.reached);
    return dfa_finish(nfa->store, &draft);
}

static uint32_t build(Nfa *nfa, const Term *term, uint32_t next);

static uint32_t build_repeat(Nfa *nfa, const Term *term, uint32_t next) {
    uint32_t start = next;
    if (term->most == ENDLESS) {
        start = nfa_either(nfa, next, next);
        nfa_redirect(nfa, start, build(nfa, term->left, start));
    }
    for (int i = term->least; i < term->most && store_spend(nfa->store, 1); i++)
        start = nfa_either(nfa, build(nfa, term->left, start), next);
    for (int i = 0; i < term->least && store_spend(nfa->store, 1); i++)
        start = build(nfa, term->left, start);
    return start;
}

static uint32_t build_word(Nfa *nfa, const char *word, uint32_t next) {
    size_t length = strlen(word), count = 0;
    CodeRange *characters = store_new(nfa->store, length, sizeof *characters);
    for (size_t at = 0; at < length; count++)
        characters[count].first = characters[count].last = dfa_read_character(word, length, &at);
    while (count--)
        next = nfa_character(nfa, &characters[count], 1, next);
    return next;
}

/* The rest of the text must fit both what follows and the look-ahead, or only the first. */
static uint32_t build_look_ahead(Nfa *nfa, const Term *term, uint32_t next) {
    const Dfa *rest = nfa_determinize(nfa, next);
    const Dfa *ahead = nfa_determinize(nfa, build(nfa, term->left, NFA_MATCH));
    return nfa_embed(nfa, (term->kind == AHEAD ? dfa_both : dfa_without)(nfa->store, rest, ahead));
}

static uint32_t build(Nfa *nfa, const Term *term, uint32_t next) {
    for (; term->kind == SEQUENCE; term = term->left)
        next = build(nfa, term->right, next);
    if (!store_spend(nfa->store, 1))
        return next;
    switch (term->kind) {
    case SET:
        return nfa_character(nfa, term->ranges, term->range_count, next);
    case WORD:
        return build_word(nfa, term->word, next);
    case CHOICE:
        return nfa_either(nfa, build(nfa, term->left, next), build(nfa, term->right, next));
    case REPEAT:
        return build_repeat(nfa, term, next);
    case START:
    case END:
        return add_node(nfa, (NfaNode){term->kind == START ? AT_START : AT_END, .next = next});
    case AHEAD:
    case NOT_AHEAD:
        return build_look_ahead(nfa, term, next);
    default:
        return next;
    }
}

const Dfa *dfa_of_term(Store *store, const Term *term, bool anchored) {
    Nfa nfa = {.store = store};
    uint32_t start = build(&nfa, term, add_node(&nfa, (NfaNode){.kind = MATCH}));
    CodeRange everything = {0, LAST_CODE_POINT};
    if (!anchored) {
        start = nfa_either(&nfa, start, start);
        nfa_redirect(&nfa, start, nfa_character(&nfa, &everything, 1, start));
    }
    const Dfa *dfa = nfa_determinize(&nfa, start);
    buffer_free(&nfa.nodes);
    return dfa;
}
