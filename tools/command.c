#include "command.h"

#include <stdio.h>
#include <string.h>

#include "base/arguments.h"

static void print_commands(FILE *out, const char *parent, const Command *table) {
    fprintf(out, "usage: %s COMMAND [options]\n\n", parent);
    for (const Command *command = table; command->name; command++)
        fprintf(out, "  %-10s %s\n", command->name, command->summary);
    fprintf(out, "\n`%s COMMAND --help` lists a command's options.\n", parent);
}

Status command_dispatch(const char *parent, const Command *table, int count, char **arguments,
                        Error *error) {
    if (count == 0) {
        print_commands(stderr, parent, table);
        error_format(error, "no command given");
        return STATUS_USAGE;
    }
    Argument first = arguments_take(&(Arguments){arguments, count});
    if (first.kind == ARGUMENT_HELP || strcmp(first.text, "help") == 0) {
        print_commands(stdout, parent, table);
        return STATUS_OK;
    }
    for (const Command *command = table; command->name; command++)
        if (strcmp(arguments[0], command->name) == 0)
            return command->run(count - 1, arguments + 1, error);
    error_format(error, "unknown command '%s'; `%s --help` lists them", arguments[0], parent);
    return STATUS_USAGE;
}
