#include "flags.h"

#include "cli.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* They are those of Open MPI 4.1 and 5, and of the Hydra of MPICH 4 and 5. A row with no text is left out of the help.
 */
static const struct flag flags[] = {
    {"", "", HEADING, "Ranks and hosts"},
    {"-n -np -c", "N", RANKS, "ranks of this program (default: one for each slot, or 1 each for several programs)"},
    {"-ppn -N -npernode -perhost", "N", PER_HOST, "slots on each host"},
    {"-pernode", "", SAME_AS, "-ppn=1"},
    {"-host -hosts -hostlist -H", "HOST[:SLOTS],...", HOSTS, "where to run; each program may have its own list"},
    {"-hostfile -machinefile -f -machine -machines -machinelist", "FILE", HOSTFILE, "the same, from a file"},
    {"--default-hostfile", "FILE", DEFAULT_HOSTFILE, "the same, if no other is given (default: $HYDRA_HOST_FILE)"},
    {"-rmk", "slurm|user", ALLOCATION,
     "whether, with none of those, the hosts are Slurm's allocation (default: slurm)"},
    {"-order-nodes", "ascending|descending", ORDER_HOSTS, "sort the hosts by their slots"},
    {"-nolocal -skip-launch-node", "", SAME_AS, "--map-by=:nolocal"},
    {"--oversubscribe", "", SAME_AS, "--map-by=:oversubscribe"},
    {"--nooversubscribe", "", SAME_AS, "--map-by=:nooversubscribe"},
    {"-configfile --app", "FILE", PROGRAM_FILE, "read the programs, with their flags, from a file: one a line"},

    {"", "", HEADING, "Placement"},
    {"--map-by --mca=rmaps_base_mapping_policy --mca=rmaps_default_mapping_policy", "POLICY", MAP,
     "slot, node, seq, rankfile, pe-list=CPUS, ppr:N:LEVEL or LEVEL[:N]; then :PE=N, :span, :nolocal, "
     ":[no]oversubscribe, :hwtcpus, :ordered or :file=FILE"},
    {"--rank-by --mca=rmaps_base_ranking_policy", "POLICY", RANK_BY, "slot, node, fill, span or LEVEL[:span]"},
    {"--bind-to -binding --mca=hwloc_base_binding_policy --mca=hwloc_default_binding_policy", "POLICY", BIND,
     "none, LEVEL[:N], cpu-list[:ordered], or by the kernel's numbers rr or user:0+2,1+3"},
    {"--rankfile -rf", "FILE", RANKFILE, "a line for each rank, like `rank 0=HOST slot=1:0-2`"},
    {"--mca=rmaps_rank_file_physical", "", PHYSICAL, "a rank file has the kernel's numbers"},
    {"-rankmap", "LIST", RANK_MAP, "the host of each rank, from 0; (FIRST,HOSTS,EACH) stands for a block of them"},
    {"--cpu-set --cpu-list", "CPUS", ONLY_CPUS, "use only these, like 0,2-5"},
    {"--cpus-per-proc --cpus-per-rank", "N", SAME_AS, "--map-by=:PE=$"},
    {"--use-hwthread-cpus", "", SAME_AS, "--map-by=:hwtcpus"},
    {"-npersocket", "N", SAME_AS, "--map-by=ppr:$:socket"},
    {"--ppr", "N:LEVEL", SAME_AS, "--map-by=ppr:$"},
    {"-bynode", "", SAME_AS, "--map-by=node"},
    {"-byslot", "", SAME_AS, "--map-by=slot"},
    {"-bysocket", "", SAME_AS, "--map-by=socket"},
    {"-bycore", "", SAME_AS, "--map-by=core"},
    {"--bind-to-core", "", SAME_AS, "--bind-to=core"},
    {"--bind-to-socket", "", SAME_AS, "--bind-to=socket"},
    {"-membind", "POLICY", MEMORY, "none, firsttouch, bind:NODES or interleave:NODES"},
    {"-gpus-per-proc -g", "N|auto", GPUS, "give each rank of a host its own N of CUDA_VISIBLE_DEVICES"},
    {"--report-bindings --display=bindings", "", REPORT_BINDINGS, "show each rank's CPUs, on standard error"},
    {"--display-map --display-devel-map --display-diffable-map --display-topo --display=map --display=map-devel "
     "--display=topo",
     "", SHOW_MAP, "show each rank's place before the job starts"},
    {"--display-allocation --display-devel-allocation --display=allocation", "", SHOW_HOSTS, "show the hosts' slots"},
    {"--do-not-launch --runtime-options=donotlaunch", "", DRY_RUN, "stop after that"},

    {"", "", HEADING, "Environment"},
    {"-x --set-env", "NAME[=VALUE]", EXPORT,
     "give all ranks this variable, or after a `:` that program this value; NAME* gives all that start so"},
    {"--mca=mca_base_env_list", "NAME[=VALUE];...", EXPORT_LIST, "give all ranks these"},
    {"-genv", "NAME VALUE", SET_ALL, "give all ranks this variable"},
    {"-env", "NAME VALUE", SET, "the same, for this program"},
    {"--unset-env", "NAME", UNSET, "take it, or all of NAME*, away"},
    {"--prepend-env", "NAME[:] VALUE", PREPEND, "put VALUE and the separator in the brackets before its value"},
    {"--append-env", "NAME[:] VALUE", APPEND, "the same, after it"},
    {"-genvall --runtime-options=fwd-environment", "", PASS_ALL, "send all variables to other hosts"},
    {"-genvlist", "NAME,...", PASS_LIST, "send only these, those named above, and Tutti's settings"},
    {"-genvnone", "", PASS_LIST, "the same, with an empty list"},
    {"-envall", "", PROGRAM_PASS_ALL, "as -genvall, for this program"},
    {"-envlist", "NAME,...", PROGRAM_PASS_LIST, "as -genvlist, for this program"},
    {"-envnone", "", PROGRAM_PASS_LIST, "as -genvnone, for this program"},
    {"-wdir -wd", "FOLDER", FOLDER, "where this program starts"},
    {"-path", "FOLDER:...", SEARCH_PATH, "where to look for this program, before PATH"},
    {"-usize", "N|system|infinite", UNIVERSE, "MPI_UNIVERSE_SIZE (default: $MPIEXEC_UNIVERSE_SIZE)"},
    {"-iface --mca=btl_tcp_if_include", "NAME,...", INTERFACES, "the network interfaces, or subnets, to use"},
    {"--mca=btl_tcp_if_exclude", "NAME,...", NOT_INTERFACES, "those not to use"},
    {"--as", "LIBRARY", AS, "swap Tutti in for nccl, mccl or gloo too, as `tutti run --as` does"},
    {"--keep-mpi", "", KEEP_MPI, "leave a prebuilt program the MPI that it was built with"},

    {"", "", HEADING, "Input and output"},
    {"--stdin", "RANK|none", INPUT, "who gets standard input (default: 0)"},
    {"--tag-output -prepend-rank -l --output=tag --output=tag-detailed --output=tag-fullname", "", TAG,
     "start each line with its rank"},
    {"-prepend-pattern", "PATTERN", PREFIX,
     "or with this: %r is the rank, %h its host, %t the seconds since the start"},
    {"--timestamp-output --output=timestamp", "", TIMESTAMP, "start each line with the date and time"},
    {"--merge-stderr-to-stdout --output=merge-stderr-to-stdout", "", MERGE, "send standard error to standard output"},
    {"-output-from", "RANK", ONLY_RANK, "show the output of this rank only"},
    {"-outfile-pattern -outfile", "PATTERN", OUTPUT_PATTERN, "write standard output to such files instead"},
    {"-errfile-pattern -errfile", "PATTERN", ERROR_PATTERN, "the same for standard error"},
    {"--output-filename --output-directory --output=directory", "FOLDER[:nojobid][:nocopy]", OUTPUT_FOLDER,
     "also write to FOLDER/1/rank.RANK/stdout and stderr"},
    {"--output=file", "NAME[:nocopy]", OUTPUT_FILE, "also write both to NAME.RANK"},
    {"--output=nocopy", "", NO_COPY, "write only to those files"},
    {"--report-pid", "FILE|-|+", REPORT_PID, "write mpirun's process id there, or to standard output or error"},

    {"", "", HEADING, "Limits and faults"},
    {"--timeout --runtime-options=timeout", "[[HOURS:]MINUTES:]SECONDS", TIMEOUT,
     "end the job after that long, with status 110 (default: $MPIEXEC_TIMEOUT)"},
    {"--get-stack-traces --runtime-options=get-stack-traces", "", STACK_TRACES,
     "at that limit, show all ranks' stacks"},
    {"--with-ft --mca=mpi_ft_enable", "ulfm|no", WITH_FT, "let the program go on, and succeed, after a rank is killed"},
    {"-disable-auto-cleanup --enable-recovery --runtime-options=recoverable", "", SAME_AS, "--with-ft=ulfm"},
    {"-enable-auto-cleanup --disable-recovery", "", SAME_AS, "--with-ft=no"},

    {"", "", HEADING, "Other flags"},
    {"-launcher -launcher-exec -bootstrap -bootstrap-exec -localhost", "VALUE", FOR_HYDRA,
     "how Hydra reaches other hosts"},
    {"-enable-x -disable-x -hybrid-hosts", "", FOR_HYDRA, "likewise"},
    {"--prefix --pmix-prefix --launch-agent --tmpdir --mca=plm* --mca=oob* --mca=routed*", "VALUE", FOR_OPEN_MPI,
     "how Open MPI's launcher reaches them"},
    {"--noprefix", "", FOR_OPEN_MPI, "likewise"},
    {"--mca --gmca --omca --gomca --prtemca --pmixmca --gpmixmca", "NAME VALUE", MCA,
     "a parameter that is not in this list has no effect"},
    {"--tune", "FILE,...", FLAG_FILES, "read flags, and parameters as NAME = VALUE, from these files"},
    {"--mca=rmaps", "MAPPER", MAPPER, "seq is `--map-by seq`; the flags above choose the others"},
    {"--output", "WORD,...", SUBFLAGS, "takes the words in this list"},
    {"--display", "WORD,...", SUBFLAGS, "likewise"},
    {"--runtime-options --rtos", "WORD,...", SUBFLAGS, "likewise"},
    {"--version -V -info", "", VERSION, "show the version"},
    {"--help -h", "", HELP, "show this help"},

    {"", "", HEADING, "Accepted, with no effect"},
    {"--allow-run-as-root --report-state-on-timeout --report-child-jobs-separately -print-all-exitcodes --output=raw "
     "--runtime-options=report-state-on-timeout --runtime-options=report-child-jobs-separately "
     "--runtime-options=notifyerrors",
     "", IGNORE, "Tutti needs no such request: it names a failed rank, and at the time limit what each waits for"},
    {"-v --verbose -q --quiet -d -debug --debug-devel --debug-daemons --debug-daemons-file --leave-session-attached "
     "--show-progress --output-proctable --no-ready-msg -profile --display=cpus "
     "--runtime-options=show-progress --runtime-options=output-proctable "
     "--runtime-options=aggregate-help-messages",
     "", IGNORE, "another launcher's own reports"},
    {"--novm --do-not-resolve --fwd-mpirun-port --use-regexp --enable-instant-on-support --hetero-nodes --set-sid "
     "--no-app-prefix -pmi-port -disable-hostname-propagation -enable-hostname-propagation "
     "--runtime-options=default-exec-agent",
     "", IGNORE, "its inner workings"},
    {"-demux -topolib --personality --max-vm-size --app-pmix-prefix --spawn-timeout --forward-signals "
     "--runtime-options=spawn-timeout",
     "VALUE", IGNORE, "likewise"},
    {"-am --gpu-support -memory-alloc-kinds --cartofile -cf", "VALUE", IGNORE, "settings of another MPI"},

    {"", "", HEADING, "Refused"},
    {"--continuous --max-restarts --runtime-options=continuous --runtime-options=autorestart "
     "--runtime-options=max-restarts",
     "", REFUSE, "use `tutti run --respawn`"},
    {"--runtime-options=error-nonzero-status", "", REFUSE, "use `tutti run --keep-going`"},
    {"--preload-binary -s --preload-files", "", REFUSE, "put the files in a shared folder, or copy them first"},
    {"--set-cwd-to-session-dir", "", REFUSE, "use -wdir"},
    {"--xml --xml-file --output=xml", "", REFUSE, "use --tag-output or --output-filename"},
    {"--xterm --debugger -tv --stop-on-exec --stop-in-init --stop-in-app --runtime-options=stop-on-exec "
     "--runtime-options=stop-in-init --runtime-options=stop-in-app --runtime-options=exec-agent",
     "", REFUSE, "put the tool before the program, as in `mpirun -n 2 xterm -e gdb ./program`"},
    {"--index-argv-by-rank", "", REFUSE, "read PMI_RANK or OMPI_COMM_WORLD_RANK"},
    {"--pset", "", REFUSE, "split the world by MPI_APPNUM"},
    {"-gpu-subdevs-per-proc", "", REFUSE, "use -gpus-per-proc"},
    {"--add-host --add-hostfile", "", REFUSE, "use -host or -hostfile"},
    {"--dvm --hnp --system-server --singleton --keepalive --report-uri --report-events --ompi-server -nameserver", "",
     REFUSE, "Tutti needs no server, so leave it out; jobs share names through TUTTI_NAME_FOLDER"},

    {"--program-name", "NAME", PROGRAM_NAME, NULL}, /* from MPI_Comm_spawn, which wraps each program */
    {"--under", "hydra|openmpi", UNDER, NULL},
    {"--start-folder", "FOLDER", START_FOLDER, NULL},
    {"--host-of-ranks", "LIST", HOST_OF_RANKS, NULL},
    {"--slots-of-ranks", "LIST", SLOTS_OF_RANKS, NULL},
};

enum { MAX_NAME = 64 };

/* Copies the next of a row's names. Returns false after the last. */
static bool next_name(const char **names, char name[MAX_NAME])
{
    int length = (int)strcspn(*names, " ");
    snprintf(name, MAX_NAME, "%.*s", length, *names);
    *names += length + ((*names)[length] == ' ');
    return length > 0;
}

static const char *without_dashes(const char *word)
{
    return word + (word[1] == '-' ? 2 : 1);
}

static _Noreturn void unknown(const char *word)
{
    static struct cli_words known;
    char name[MAX_NAME];
    for (const struct flag *flag = flags; flag < flags + CLI_COUNT(flags); flag++)
        for (const char *names = flag->names; flag->text && next_name(&names, name);)
            if (!strchr(name, '='))
                cli_words_add(&known, cli_format("%s", name));
    cli_unknown("option", word, known.items, (size_t)known.count, sizeof *known.items);
}

const struct flag *flags_find(const char *word)
{
    char name[MAX_NAME];
    for (const struct flag *flag = flags; flag < flags + CLI_COUNT(flags); flag++)
        for (const char *names = flag->names; next_name(&names, name);)
            if (strcmp(without_dashes(word), without_dashes(name)) == 0)
                return flag;
    unknown(word);
}

const struct flag *flags_find_word(const struct flag *parent, const char *word)
{
    size_t length = strcspn(parent->names, " ");
    char name[MAX_NAME];
    for (const struct flag *flag = flags; flag < flags + CLI_COUNT(flags); flag++) {
        for (const char *names = flag->names; next_name(&names, name);) {
            if (strncmp(name, parent->names, length) != 0 || name[length] != '=')
                continue;
            const char *own = name + length + 1;
            if (parent->action == MCA ? fnmatch(own, word, 0) == 0 : cli_abbreviates(word, own))
                return flag;
        }
    }
    return NULL;
}

int flags_value_count(const struct flag *flag)
{
    return !*flag->values ? 0 : strchr(flag->values, ' ') ? 2 : 1;
}

/* Prints "--output=tag" as it is typed, with a space. */
static void print_name(const char *name)
{
    int length = (int)strcspn(name, "=");
    printf("%.*s%s%s", length, name, name[length] ? " " : "", name + length + (name[length] != '\0'));
}

static void print_flag(const struct flag *flag)
{
    enum { WIDTH = 100 };
    char name[MAX_NAME];
    size_t column = 0;
    for (const char *names = flag->names; next_name(&names, name); column += strlen(name) + 2) {
        bool wraps = column + strlen(name) > WIDTH;
        fputs(!column ? "  " : wraps ? ",\n  " : ", ", stdout);
        column = wraps ? 0 : column;
        print_name(name);
    }
    bool takes_equals = strchr(name, '=') && strncmp(name, "--mca", 5) != 0 && !strchr(flag->names, ' ');
    printf("%s%s\n      ", !*flag->values ? "" : takes_equals ? "=" : " ", flag->values);
    if (flag->action != SAME_AS) {
        puts(flag->text);
        return;
    }
    char *other = flags_substitute(flag, flag->values);
    fputs("the same as `", stdout);
    print_name(other);
    puts("`");
    free(other);
}

char *flags_substitute(const struct flag *flag, const char *value)
{
    int before = (int)strcspn(flag->text, "$");
    bool has_value = flag->text[before];
    return cli_format("%.*s%s%s", before, flag->text, has_value ? value : "", flag->text + before + has_value);
}

void flags_print_help(void)
{
    puts("Usage: mpirun [FLAG...] PROGRAM [ARGUMENT...] [: [FLAG...] PROGRAM [ARGUMENT...]]...\n\n"
         "Starts the ranks of a job on Tutti, with the flags of Open MPI's launcher or Hydra. Each takes one dash or "
         "two.\n"
         "A LEVEL is hwthread, core, l1cache to l5cache, die, numa, socket, package or machine.");
    for (const struct flag *flag = flags; flag < flags + CLI_COUNT(flags); flag++) {
        if (flag->action == HEADING)
            printf("\n%s:\n", flag->text);
        else if (flag->text)
            print_flag(flag);
    }
}
