#include "response_store.h"

#include <openssl/sha.h>
#include <pthread.h>
#include <search.h>
#include <stdio.h>
#include <sys/queue.h>

enum { MAX_ID_BYTES = 47, NODE_BYTES = 64 /* about what the index takes for an entry */ };

/* A response's id, or that of an item of its output. */
typedef struct {
    char id[MAX_ID_BYTES + 1];
    StoredResponse *response;
    size_t start, length; /* in its items; a response's own has no length */
} Entry;

/* Once it is published, only the last group changes, and under the lock. */
struct StoredResponse {
    StoreView view;
    StoredResponse *previous;
    Buffer items;
    size_t earlier_bytes; /* of the items before them */

    int holds;      /* by requests, by later responses, and by the index */
    size_t charged; /* of the store's bytes */
    Buffer body;    /* these two until it is removed */
    Buffer entries;
    TAILQ_ENTRY(StoredResponse) link;
};

struct ResponseStore {
    pthread_mutex_t lock;
    void *index;                       /* of Entries, for tsearch() */
    TAILQ_HEAD(, StoredResponse) used; /* those in the index, the least recent first */
    size_t bytes, most_bytes;
};

static int compare_entries(const void *a, const void *b) {
    return strcmp(((const Entry *)a)->id, ((const Entry *)b)->id);
}

static Entry *first_entry(const StoredResponse *response) {
    return (Entry *)response->entries.data;
}

static Entry *entries_end(const StoredResponse *response) {
    return first_entry(response) + response->entries.length / sizeof(Entry);
}

/* Under the lock */

static void charge(StoredResponse *response, size_t bytes) {
    response->view.store->bytes += bytes - response->charged;
    response->charged = bytes;
}

static void release(StoredResponse *response) {
    while (response && --response->holds == 0) {
        StoredResponse *previous = response->previous;
        charge(response, 0);
        buffer_free(&response->items);
        buffer_free(&response->entries);
        free(response);
        response = previous;
    }
}

static void remove_response(ResponseStore *store, StoredResponse *response) {
    for (Entry *entry = first_entry(response); entry < entries_end(response); entry++)
        tdelete(entry, &store->index, compare_entries);
    TAILQ_REMOVE(&store->used, response, link);
    buffer_free(&response->entries);
    buffer_free(&response->body);
    charge(response, sizeof *response + response->items.capacity);
    release(response);
}

/* Counts as a use. */
static const Entry *find(StoreView view, Span id, bool is_item) {
    Entry wanted = {0};
    if (id.length > MAX_ID_BYTES || memchr(id.data, 0, id.length))
        return NULL;
    memcpy(wanted.id, id.data, id.length);
    Entry *const *node = tfind(&wanted, &view.store->index, compare_entries);
    if (!node || ((*node)->length > 0) != is_item ||
        memcmp((*node)->response->view.owner, view.owner, sizeof view.owner) != 0)
        return NULL;
    TAILQ_REMOVE(&view.store->used, (*node)->response, link);
    TAILQ_INSERT_TAIL(&view.store->used, (*node)->response, link);
    return *node;
}

/* The store */

ResponseStore *response_store_new(size_t most_bytes) {
    ResponseStore *store = xcalloc(1, sizeof *store);
    pthread_mutex_init(&store->lock, NULL);
    TAILQ_INIT(&store->used);
    store->most_bytes = most_bytes;
    return store;
}

static void shrink_to(ResponseStore *store, size_t bytes) {
    while (store->bytes > bytes && !TAILQ_EMPTY(&store->used))
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): removal does update the list head */
        remove_response(store, TAILQ_FIRST(&store->used));
}

void response_store_free(ResponseStore *store) {
    shrink_to(store, 0);
    pthread_mutex_destroy(&store->lock);
    free(store);
}

StoreView response_store_view(ResponseStore *store, Span api_key) {
    StoreView view = {.store = store};
    SHA256((const uint8_t *)api_key.data, api_key.length, view.owner);
    return view;
}

/* Making a response */

StoredResponse *response_store_begin(StoreView view, StoredResponse *previous, Span input_items) {
    StoredResponse *response = xmalloc(sizeof *response);
    *response = (StoredResponse){
        view, previous, .earlier_bytes = response_store_history_bytes(previous), .holds = 1};
    text_add(&response->items, input_items);
    return response;
}

static void add_entry(StoredResponse *response, const char *id, size_t length) {
    Entry entry = {.response = response, .start = response->items.length, .length = length};
    REQUIRE(snprintf(entry.id, sizeof entry.id, "%s", id) <= MAX_ID_BYTES);
    buffer_add(&response->entries, &entry, sizeof entry);
}

void response_store_add_output(StoredResponse *response, const char *item_id, Span item) {
    add_entry(response, item_id, item.length - strlen(","));
    text_add(&response->items, item);
}

void response_store_publish(StoredResponse *response, const char *id, Span body) {
    ResponseStore *store = response->view.store;
    add_entry(response, id, 0);
    text_add(&response->body, body);
    size_t index_bytes =
        response->entries.capacity + response->entries.length / sizeof(Entry) * NODE_BYTES;
    pthread_mutex_lock(&store->lock);
    charge(response,
           sizeof *response + response->items.capacity + response->body.capacity + index_bytes);
    shrink_to(store, store->most_bytes);
    for (Entry *entry = first_entry(response); entry < entries_end(response); entry++)
        REQUIRE(tsearch(entry, &store->index, compare_entries));
    TAILQ_INSERT_TAIL(&store->used, response, link);
    response->holds++;
    pthread_mutex_unlock(&store->lock);
}

/* Using one */

StoredResponse *response_store_hold(StoreView view, Span id) {
    if (!view.store)
        return NULL;
    pthread_mutex_lock(&view.store->lock);
    const Entry *entry = find(view, id, false);
    StoredResponse *response = entry ? entry->response : NULL;
    if (response)
        response->holds++;
    pthread_mutex_unlock(&view.store->lock);
    return response;
}

void response_store_release(StoredResponse *response) {
    if (!response)
        return;
    ResponseStore *store = response->view.store;
    pthread_mutex_lock(&store->lock);
    release(response);
    pthread_mutex_unlock(&store->lock);
}

size_t response_store_history_bytes(const StoredResponse *response) {
    return response ? response->earlier_bytes + response->items.length : 0;
}

void response_store_write_history(const StoredResponse *response, Buffer *out) {
    char *history = buffer_extend(out, response_store_history_bytes(response));
    for (; response; response = response->previous)
        memcpy(history + response->earlier_bytes, buffer_text(&response->items),
               response->items.length);
}

static bool write_stored(StoreView view, Span id, bool is_item, Buffer *out) {
    if (!view.store)
        return false;
    pthread_mutex_lock(&view.store->lock);
    const Entry *entry = find(view, id, is_item);
    if (entry && is_item)
        buffer_add(out, entry->response->items.data + entry->start, entry->length);
    else if (entry)
        text_add(out, span_of(&entry->response->body));
    pthread_mutex_unlock(&view.store->lock);
    return entry;
}

bool response_store_write_body(StoreView view, Span id, Buffer *out) {
    return write_stored(view, id, false, out);
}

bool response_store_write_item(StoreView view, Span item_id, Buffer *out) {
    return write_stored(view, item_id, true, out);
}

bool response_store_delete(StoreView view, Span id) {
    pthread_mutex_lock(&view.store->lock);
    const Entry *entry = find(view, id, false);
    bool found = entry;
    if (found)
        remove_response(view.store, entry->response);
    pthread_mutex_unlock(&view.store->lock);
    return found;
}
