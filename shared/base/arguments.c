#include "base/arguments.h"

#include <string.h>

static const char *take_text(Arguments *rest) {
    rest->count--;
    return *rest->texts++;
}

Argument arguments_take(Arguments *rest) {
    const char *text = take_text(rest);
    Argument argument = {ARGUMENT_FLAG, text, (int)strcspn(text, "="), NULL};
    if (text[0] != '-')
        argument.kind = ARGUMENT_OPERAND;
    else if (strcmp(text, "--help") == 0 || strcmp(text, "-h") == 0)
        argument.kind = ARGUMENT_HELP;
    else if (text[argument.name_length])
        argument.value = text + argument.name_length + 1;
    else if (rest->count > 0)
        argument.value = take_text(rest);
    return argument;
}

bool argument_is(const Argument *argument, const char *name) {
    size_t length = strlen(name);
    return (size_t)argument->name_length == length + 2 && strncmp(argument->text, "--", 2) == 0 &&
           strncmp(argument->text + 2, name, length) == 0;
}
