/* Messages as clients send them, made to fit the template. */
#pragma once

#include "traits.h"

/* Rewrites chat->messages in place; docs/reference/text.md lists the rules. */
bool history_fit(Chat *chat, const Traits *traits, Error *error);
