/* MPI's point-to-point calls. */
#include "face.h"

#include <limits.h>
#include <string.h>

_Static_assert((int)MPI_ANY_SOURCE == (int)TUTTI_ANY_SOURCE, "a source goes to the engine as it is");

static inline void message_send(const char *call, tutti_comm *comm, const void *buffer, size_t bytes, int dest, int tag,
                                tutti_request **request)
{
    face_refuse_in_place(call, buffer, "the send buffer");
    if (dest != MPI_PROC_NULL)
        face_result(call, tutti_send(comm, buffer, bytes, TUTTI_UINT8, dest, tag, request));
}

static inline void message_receive(const char *call, tutti_comm *comm, void *buffer, size_t bytes, int source, int tag,
                                   MPI_Status *status)
{
    face_refuse_in_place(call, buffer, "the receive buffer");
    if (tag < 0 && tag != MPI_ANY_TAG)
        face_fail(call, MPI_ERR_TAG, "tag %d is negative, and not MPI_ANY_TAG", tag);
    tutti_envelope envelope = {MPI_PROC_NULL, MPI_ANY_TAG, 0};
    if (source != MPI_PROC_NULL)
        face_result(
            call, tutti_recv(comm, buffer, bytes, TUTTI_UINT8, source, tag < 0 ? TUTTI_ANY_TAG : tag, &envelope, NULL));
    if (status != MPI_STATUS_IGNORE) {
        status->MPI_SOURCE = envelope.source;
        status->MPI_TAG = envelope.tag;
        memcpy(status->MPI_internal, &envelope.bytes, sizeof envelope.bytes);
    }
}

int PMPI_Send(const void *buf, int count, MPI_Datatype datatype, int dest, int tag, MPI_Comm comm)
{
    message_send(__func__, face_comm(__func__, comm), buf, face_bytes(__func__, count, datatype), dest, tag, NULL);
    return MPI_SUCCESS;
}
FACE_EXPORT(Send);

int PMPI_Recv(void *buf, int count, MPI_Datatype datatype, int source, int tag, MPI_Comm comm, MPI_Status *status)
{
    message_receive(__func__, face_comm(__func__, comm), buf, face_bytes(__func__, count, datatype), source, tag,
                    status);
    return MPI_SUCCESS;
}
FACE_EXPORT(Recv);

int PMPI_Sendrecv(const void *sendbuf, int sendcount, MPI_Datatype sendtype, int dest, int sendtag, void *recvbuf,
                  int recvcount, MPI_Datatype recvtype, int source, int recvtag, MPI_Comm comm, MPI_Status *status)
{
    tutti_comm *engine = face_comm(__func__, comm);
    tutti_request *sending = NULL;
    message_send(__func__, engine, sendbuf, face_bytes(__func__, sendcount, sendtype), dest, sendtag, &sending);
    message_receive(__func__, engine, recvbuf, face_bytes(__func__, recvcount, recvtype), source, recvtag, status);
    return sending ? face_result(__func__, tutti_wait(sending)) : MPI_SUCCESS;
}
FACE_EXPORT(Sendrecv);

int PMPI_Get_count(const MPI_Status *status, MPI_Datatype datatype, int *count)
{
    face_require(__func__, status, "status");
    face_require(__func__, count, "count");
    size_t bytes, each = face_type(__func__, datatype)->bytes;
    memcpy(&bytes, status->MPI_internal, sizeof bytes);
    *count = bytes % each || bytes / each > INT_MAX ? MPI_UNDEFINED : (int)(bytes / each);
    return MPI_SUCCESS;
}
FACE_EXPORT(Get_count);
