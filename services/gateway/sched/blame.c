#include "blame.h"

#include <inttypes.h>

int blame_suspects(const Peers *peers, Role role, uint64_t peer, uint64_t number) {
    const Transport *transport = &peers->transport;
    const DeathNote note = transport->look(transport->context, role, peer).record.note;
    for (int i = 0; note.faulted && i < MIN(note.request_count, MAX_BATCH); i++)
        if (note.requests[i] == number)
            return note.request_count;
    return 0;
}

Fault fault_of_failure(const Failure *failure, Role role) {
    return failure->bad_request ? fault_of(FAULT_INVALID, "%s", failure->text)
                                : fault_of(FAULT_INTERNAL, "The %s service failed: %s",
                                           role_name(role), failure->text);
}

Fault fault_of_crashes(Role role, uint64_t number) {
    return fault_of(FAULT_INTERNAL,
                    "This request made the %s service fail twice, and is not tried again. The "
                    "server's log has the cause, under request %016" PRIx64 ".",
                    role_name(role), number);
}

Fault fault_of_absence(Role role) {
    return fault_of(FAULT_UNAVAILABLE, "The %s service stopped, and has not come back.",
                    role_name(role));
}
