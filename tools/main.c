/* `coppice`: finds the subcommand. */
#include <string.h>

#include "base/version.h"
#include "cli/command.h"
#include "cli/terminal.h"

typedef struct {
    const char *name, *summary;
    CommandBody *run;
} Command;

static void print_commands(FILE *out, const char *parent, const Command *table) {
    fprintf(out, "usage: %s COMMAND [options]\n\n", parent);
    for (const Command *command = table; command->name; command++)
        fprintf(out, "  %-10s %s\n", command->name, command->summary);
    fprintf(out, "\n`%s COMMAND --help` lists a command's options.\n", parent);
}

/* Runs the command that the first argument names, or lists them for --help. `parent` is what was
 * typed before it. The table ends with an empty entry. */
static Status command_dispatch(const char *parent, const Command *table, int count,
                               char **arguments, Error *error) {
    if (count == 0) {
        print_commands(stderr, parent, table);
        return usage_error(error, "no command given");
    }
    const char *first = argument_trim(arguments[0]);
    if (argument_asks_for_help(first) || strcmp(first, "help") == 0) {
        print_commands(stdout, parent, table);
        return STATUS_OK;
    }
    Suggestion suggestion = {.typed = first, .length = strlen(first)};
    for (const Command *command = table; command->name; command++) {
        if (strcmp(first, command->name) == 0)
            return command->run(count - 1, arguments + 1, error);
        suggestion_offer(&suggestion, command->name);
    }
    if (suggestion.best)
        return usage_error(error, "unknown command '%s'; did you mean %s?", first, suggestion.best);
    return usage_error(error, "unknown command '%s'; `%s --help` lists them", first, parent);
}

static Status bench_command(int count, char **arguments, Error *error) {
    static const Command benchmarks[] = {
        {"limits", "measure how fast this CPU could run a model", bench_limits_command},
        {"kernels", "time each kernel against the device's measured limits", bench_kernels_command},
        {"model", "time whole passes through a server of its own", bench_model_command},
        {"replay", "play recorded agent conversations against a server", replay_command},
        {"draft", "run the drafter over recorded replies", draft_command},
        {"quality", "compare a quantised model's answers with the original's", quality_command},
        {0},
    };
    return command_dispatch("coppice bench", benchmarks, count, arguments, error);
}

static Status version_command(int count, char **arguments, Error *error) {
    (void)count, (void)arguments, (void)error;
    printf("coppice %s\n", coppice_version);
    return STATUS_OK;
}

static Status build_command(int count, char **arguments, Error *error) {
    (void)count, (void)arguments, (void)error;
    puts(coppice_build_text);
    return STATUS_OK;
}

static const Command commands[] = {
    {"serve", "serve a model over an OpenAI-compatible API", serve_command},
    {"download", "fetch a model into the Hugging Face cache", download_command},
    {"list", "list the downloaded models", list_command},
    {"remove", "delete a downloaded model", remove_command},
    {"chat", "talk to a server from the terminal", chat_command},
    {"status", "show a running server's services, speed and cache", status_command},
    {"scale", "change how many workers a running server has", scale_command},
    {"restart", "restart the services of one role", restart_command},
    {"health", "check one service of a running server, as in its container", health_command},
    {"profile", "record a running server into a Perfetto trace", profile_command},
    {"inspect", "show a model's formats, and whether it fits here", inspect_command},
    {"quantize", "write an NVFP4 checkpoint from a 16-bit one", quantize_command},
    {"bench", "measure kernels, a model or a server", bench_command},
    {"doctor", "check this machine's GPU, kernels, memory and clocks", doctor_command},
    {"--version", "print the version", version_command},
    {BUILD_ARGUMENT, "print the build id too, which all of a server's programs share",
     build_command},
    {0},
};

int main(int argc, char **argv) {
    Error error;
    Status status = command_dispatch("coppice", commands, argc - 1, argv + 1, &error);
    if (status != STATUS_OK && *error.text)
        terminal_complain("%s", error.text);
    return (int)status;
}
