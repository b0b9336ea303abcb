/* What a service's failure, death or absence means for a request. */
#pragma once

#include "peers.h"

enum { MAX_FAULTS = 2 }; /* of services that were working on one request alone */

/* Reads the note of a service that has gone. Gives how many requests it was working on if it died
 * of a fault with `number` among them, and else 0. */
int blame_suspects(const Peers *peers, Role role, uint64_t peer, uint64_t number);

Fault fault_of_failure(const Failure *failure, Role role);
Fault fault_of_crashes(Role role, uint64_t number); /* after MAX_FAULTS */
Fault fault_of_absence(Role role);
