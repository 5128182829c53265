/* The rest of NCCL 2.32's names: a prebuilt program fails to load if one that it imports is missing. None reads its
 * arguments, so this file leaves out the header, and their prototypes with it. */
#include "export.h"

typedef struct {
    int size, rank, stride;
} team;

#define UNSUPPORTED(name, reason)                  \
    API(int, name, void)                           \
    {                                              \
        return fail_unsupported(__func__, reason); \
    }

/* These have no way to return an error. */
#define UNSUPPORTED_GIVING(type, value, name, reason) \
    API(type, name, void)                             \
    {                                                 \
        fail_unsupported(__func__, reason);           \
        return (type){value};                         \
    }

static const char one_sided[] = "it has no one-sided operations";
static const char parameters[] = "`tutti info` shows its settings";
static const char device_api[] = "it has no device API";
static const char hints[] = "use the call without Config";

UNSUPPORTED(PutSignal, one_sided)
UNSUPPORTED(Signal, one_sided)
UNSUPPORTED(WaitSignal, one_sided)

UNSUPPORTED(ParamBind, parameters)
UNSUPPORTED(ParamGet, parameters)
UNSUPPORTED(ParamGetAllParameterKeys, parameters)
UNSUPPORTED(ParamGetI8, parameters)
UNSUPPORTED(ParamGetI16, parameters)
UNSUPPORTED(ParamGetI32, parameters)
UNSUPPORTED(ParamGetI64, parameters)
UNSUPPORTED(ParamGetParameter, parameters)
UNSUPPORTED(ParamGetStr, parameters)
UNSUPPORTED(ParamGetU8, parameters)
UNSUPPORTED(ParamGetU16, parameters)
UNSUPPORTED(ParamGetU32, parameters)
UNSUPPORTED(ParamGetU64, parameters)

UNSUPPORTED(AllGatherConfig, hints)
UNSUPPORTED(AllReduceConfig, hints)
UNSUPPORTED(AlltoAllConfig, hints)
UNSUPPORTED(BroadcastConfig, hints)
UNSUPPORTED(GatherConfig, hints)
UNSUPPORTED(ReduceConfig, hints)
UNSUPPORTED(ReduceScatterConfig, hints)
UNSUPPORTED(ScatterConfig, hints)

UNSUPPORTED(CommQueryProperties, device_api)
UNSUPPORTED(DevCommCreate, device_api)
UNSUPPORTED(DevCommDestroy, device_api)
UNSUPPORTED(GetCftDeviceLeInfo, device_api)
UNSUPPORTED(GetLsaDevicePointer, device_api)
UNSUPPORTED(GetLsaMultimemDevicePointer, device_api)
UNSUPPORTED(GetMultimemDeviceLeInfo, device_api)
UNSUPPORTED(GetMultimemDevicePointer, device_api)
UNSUPPORTED(GetPeerDeviceLeInfo, device_api)
UNSUPPORTED(GetPeerDevicePointer, device_api)
UNSUPPORTED(GinBarrierCreateRequirement, device_api)
UNSUPPORTED(GinInboxA2ACreateRequirement, device_api)
UNSUPPORTED(GinOutboxCreateRequirement, device_api)
UNSUPPORTED(LLA2ACreateRequirement, device_api)
UNSUPPORTED(LsaBarrierCreateRequirement, device_api)

UNSUPPORTED(SetEncryption, "it authenticates its connections, but does not encrypt them")

UNSUPPORTED_GIVING(team, 0, TeamCft, device_api)
UNSUPPORTED_GIVING(team, 0, TeamCftMultimem, device_api)
UNSUPPORTED_GIVING(team, 0, TeamLsa, device_api)
UNSUPPORTED_GIVING(team, 0, TeamRail, device_api)
UNSUPPORTED_GIVING(team, 0, TeamWorld, device_api)
UNSUPPORTED_GIVING(int, -1, TeamRankToLsa, device_api)
UNSUPPORTED_GIVING(int, -1, TeamRankToWorld, device_api)
UNSUPPORTED_GIVING(int, 0, LLA2ACalcSlots, device_api)

UNSUPPORTED(ParamDumpAll, parameters)
UNSUPPORTED(ResetDebugInit, "it reads its settings when a process makes its first communicator")
UNSUPPORTED(ResetDebugInitInternal, "it reads its settings when a process makes its first communicator")
