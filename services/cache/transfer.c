#include "transfer.h"

#include "backend/batch.h"
#include "base/memory.h"

Transfer *transfer_new(const char *salt, int length, int slot) {
    Transfer *transfer = xmalloc(sizeof *transfer);
    *transfer = (Transfer){.salt = xstrdup(salt), .length = length, .slot = slot};
    transfer->ids = xmalloc(length * sizeof *transfer->ids);
    transfer->pages = xmalloc(transfer_page_count(transfer) * sizeof *transfer->pages);
    return transfer;
}

void transfer_free(Transfer *transfer) {
    free(transfer->salt);
    free(transfer->ids);
    free(transfer->pages);
    free(transfer);
}

int transfer_page_count(const Transfer *transfer) {
    return CEIL_DIV(transfer->length, PAGE_TOKENS);
}
