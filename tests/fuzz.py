"""A peer that feeds damaged input to the handshake, the bootstrap and the links of engine/echo.c.

    fuzz.py ECHO PART SEED CASES

It knows the secret, and speaks the wire protocol by itself. The target must neither crash nor hang, and must still
serve a valid exchange afterward, which also shows that this file has kept up with the protocol. Run it only in a
network namespace of its own: the target connects to the addresses that it is told.
"""

import contextlib
import fcntl
import hashlib
import hmac
import os
import random
import socket
import struct
import subprocess
import sys
import time

BOOTSTRAP_PORT, LINK_PORT, CLOSED_PORT = 30000, 30001, 30002
MAGIC, VERSION = 0x54555454, 13
ELECTION, BOOTSTRAP, LINK = range(3)
JOIN, REDIRECT, ATTACH, ATTACHED, MISSING, TABLE, FAIL, CLOSED, LISTEN, PORT = range(10)
SEED_PUBLIC = 1
EAGER, RTS, CTS, DATA, POSTED, CREDIT, CONTROL, WIREUP, GOODBYE, ACK, PROBE, PROBE_REPLY, RAIL_DOWN = range(13)
HELLO, MESSAGE, FRAME = struct.Struct("<IHHQQ16s"), struct.Struct("<iii4x"), struct.Struct("<QIHHIiQQQi4x")
FIRST_FRAME = FRAME.pack(0, 0, ACK, 0, 0, 0, 0, 0, 0, 0)
PEER_INFO_BYTES, ENTRY_BYTES, ARENA_BYTES, FIFO_BYTES = 272, 304, 1 << 30, 1 << 18
EDGES = [0, 1, 2, 3, 7, 8, 100, 101, 4096, 1 << 18, 1 << 20, 2 << 20, 64 << 20, (1 << 31) - 1, 1 << 31, 1 << 63, -2, -1]

seed = hashlib.blake2b(f"{BOOTSTRAP_PORT}\n".encode(), digest_size=16).digest()
KEY, KEY_ID = struct.unpack("<32sQ", hashlib.blake2b(bytes([SEED_PUBLIC]) + b"fuzz\0" + seed, digest_size=40).digest())
rng = random.Random()


def damage(data, chance=1.0):
    """Usually puts an extreme value in a field. The fields that steer a parser come first in a message."""
    data = bytearray(data)
    while len(data) >= 8 and rng.random() < chance:
        width = rng.choice([1, 2, 4, 4, 8])
        at = rng.randrange(min(len(data), rng.choice([16, 56, len(data)])) // width) * width
        value = rng.choice(EDGES) + rng.choice([0, 0, 1]) if rng.random() < 0.8 else rng.getrandbits(64)
        data[at : at + width] = (value % (1 << 8 * width)).to_bytes(width, "little")
        if rng.random() < 0.1:
            data = data[: rng.randrange(len(data))] + rng.randbytes(rng.choice([0, 1, 300, 5000]))
        chance /= 2
    return bytes(data)


def read(conn, count):
    data = b""
    while len(data) < count:
        if not (more := conn.recv(count - len(data))):
            raise ConnectionResetError
        data += more
    return data


def send(conn, message, fds=()):
    socket.send_fds(conn, [struct.pack("<I", len(message)) + message], fds) if fds else conn.sendall(
        struct.pack("<I", len(message)) + message
    )


def receive(conn):
    return read(conn, *struct.unpack("<I", read(conn, 4)))


def drain_and_close(conn):
    """Returns once the target has taken in all that was sent, or has given up on it."""
    with contextlib.suppress(ConnectionError):
        conn.shutdown(socket.SHUT_WR)
        while conn.recv(1 << 20):
            pass


def proof(role, hellos):
    return hmac.digest(KEY, bytes([role]) + hellos, "sha512")[:32]


def hello(purpose, process):
    return HELLO.pack(MAGIC, VERSION, purpose, KEY_ID, process, rng.randbytes(16))


def connect(place):
    """To a port, or to the local socket of that name. The bootstrap's port is closed between two worlds."""
    while True:
        conn = socket.socket(socket.AF_INET if place < 65536 else socket.AF_UNIX)
        if conn.connect_ex(("127.0.0.1", place) if place < 65536 else f"\0tutti-{place:016x}") == 0:
            return prepare(conn)
        conn.close()
        check_target()
        time.sleep(0.001)


def prepare(conn):
    conn.settimeout(10)
    if conn.family != socket.AF_UNIX:
        conn.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return conn


def open_conn(place, purpose, process):
    conn, ours = connect(place), hello(purpose, process)
    conn.sendall(ours)
    theirs = read(conn, HELLO.size)
    assert read(conn, 32) == proof(1, ours + theirs)
    conn.sendall(proof(0, ours + theirs))
    return conn


def accept_conn(listener, process, chance=0.0):
    conn = prepare(listener.accept()[0])
    hellos = read(conn, HELLO.size) + (ours := hello(BOOTSTRAP, process))
    valid = ours + proof(1, hellos)
    conn.sendall(sent := damage(valid, chance))
    if not sent.startswith(valid):
        conn.shutdown(socket.SHUT_WR)
        with contextlib.suppress(ConnectionError):
            assert conn.recv(1) == b"", "the target believed a false proof"
        raise ConnectionResetError
    assert read(conn, 32) == proof(0, hellos)
    return conn


def new_process():
    """Lower than the target's, which makes this side the arbiter of their link."""
    return rng.randrange(1 << 16, 1 << 40)


def entry_like(original, process, local=False):
    """The target's own entry, as that of another process, which has one address where nothing listens."""
    entry = bytearray(original)
    struct.pack_into("<Q", entry, 0, process)
    struct.pack_into("<HH", entry, 200, 0, CLOSED_PORT)
    if not local:
        struct.pack_into("<Q", entry, 16, process)  # its shm_domain
    struct.pack_into("<Q", entry, PEER_INFO_BYTES, process)  # its host
    return bytes(entry)


# ---- The target is rank 0 of 6, and the root ----


def handshake(chance):
    with connect(rng.choice([BOOTSTRAP_PORT, LINK_PORT, KEY_ID])) as conn:
        conn.sendall(ours := damage(hello(rng.randrange(3), new_process()), chance / 2))
        if len(ours) == HELLO.size and chance:
            hellos, their_proof = ours + read(conn, HELLO.size), read(conn, 32)
            conn.sendall(rng.choice([their_proof, bytes(32), rng.randbytes(32), proof(0, hellos)[:31]]))
            send(conn, MESSAGE.pack(JOIN, 1, 6) + entry_like(bytes(ENTRY_BYTES), 1))
            conn.shutdown(socket.SHUT_WR)
            assert conn.recv(1) == b"", "the target answered a process with no key"
    return chance or joins(0)


def joins(chance):
    with contextlib.ExitStack() as stack:
        conns = []
        for rank in range(1, 6):
            entry = entry_like(bytes(ENTRY_BYTES), process := new_process())
            kind = CLOSED
            while kind == CLOSED:  # the last case's root was still waiting for late ranks
                conn = stack.enter_context(open_conn(BOOTSTRAP_PORT, BOOTSTRAP, process))
                send(conn, damage(MESSAGE.pack(JOIN, rank, 6) + entry, chance / 5))
                kind = MESSAGE.unpack_from(receive(conn))[0]
            conns.append(conn)
            if kind == REDIRECT:
                send(conn, damage(MESSAGE.pack(ATTACHED, rank, 0) + entry, chance / 5))
            if rng.random() < chance / 4:
                other = rng.choice([conn, stack.enter_context(open_conn(LINK_PORT, BOOTSTRAP, process))])
                send(other, damage(MESSAGE.pack(rng.randrange(PORT + 1), rank, rng.randrange(13)) + entry, 0.5))
            if kind == FAIL:
                return False
        while not chance and (kind := MESSAGE.unpack_from(message := receive(conns[0]))[0]) == MISSING:
            pass
        return chance or (kind == TABLE and len(message) == MESSAGE.size + 7 * ENTRY_BYTES)


# ---- The target is rank 1 of 2 ----


def bad_root(chance):
    with accept_conn(root, process := new_process(), chance / 4) as conn:
        theirs = receive(conn)[MESSAGE.size :]
        ours = entry_like(theirs, process)
        for _ in range(rng.randrange(4) if chance else 0):
            message = MESSAGE.pack(rng.randrange(PORT + 1), rng.randrange(-1, 3), rng.randrange(-1, 13)) + ours
            send(conn, damage(message + rng.randbytes(rng.choice([0, 10, 16, 2000])), 0.5))
        if chance:
            send(conn, damage(MESSAGE.pack(TABLE, -1, 2) + ours, 0.2) + damage(ours + theirs))
        if rng.random() < chance / 4:
            conn.sendall(damage(bytes(8)))
        drain_and_close(conn)
    return chance or channel(0)


@contextlib.contextmanager
def linked(chance, local):
    """Gives a link on which the target has sent its handshake, the start of a reply, the target's arena and
    FIFO control block, and its mailbox."""
    with accept_conn(root, process := new_process()) as conn:
        theirs = receive(conn)[MESSAGE.size :]
        ours = entry_like(theirs, process, local)
        send(conn, MESSAGE.pack(TABLE, -1, 2) + ours + ours + theirs)
        drain_and_close(conn)  # only a process that is in a table may connect
        with open_conn(struct.unpack_from("<Q", theirs)[0] if local else LINK_PORT, LINK, process) as link:
            send(link, ours[:PEER_INFO_BYTES] + bytes(32))
            length, fds, _, _ = socket.recv_fds(link, 4, 1)
            with open(fds[0], "r+b") if fds else contextlib.nullcontext() as arena:
                control = struct.unpack("<Q", read(link, int.from_bytes(length, "little"))[-16:-8])[0]
                yield (
                    link,
                    ours[:PEER_INFO_BYTES] + struct.pack("<QQ", 1, 256),
                    arena,
                    control,
                    theirs[PEER_INFO_BYTES + 16 :][:8],
                )


def frames(chance, mailbox):
    """Headers with their payloads: a plausible conversation, with some damage."""
    mailbox = int.from_bytes(mailbox, "little")
    if not chance:
        yield FRAME.pack(0, 5, EAGER, 0, 0, 9, mailbox, 5, 0, 0), b"hello"
    owed, number = {}, 0
    for token in range(rng.randrange(30) if chance else 0):
        rare = rng.choice([WIREUP, ACK, PROBE, RAIL_DOWN, POSTED])
        kind = rng.choice([EAGER] * 4 + [RTS] * 2 + [DATA] * 4 + [CTS, CONTROL, CONTROL, rare])
        length = rng.choice([0, 1, 8, 100, 101, 1000, 5000, 20000])
        payload = rng.choice([length, length, length // 2]) if kind in (EAGER, CONTROL, WIREUP) else 0
        tag, about = rng.choice([0, 1, 2, 3, 4, 5, -2, -3]), token
        if kind == DATA and owed:
            about, payload = owed.popitem()
        elif kind in (EAGER, RTS):
            owed[token] = length - payload
        elif kind == CTS:
            about = rng.randrange(3)
        extent = length * rng.randrange(2) if kind == DATA else length
        header = FRAME.pack(number, payload, kind, rng.randrange(2), about, tag, mailbox, extent, 0, 0)
        number += kind < ACK
        yield (
            damage(header, chance / 10).ljust(FRAME.size, b"\0")[: FRAME.size],
            damage(bytes(payload)).ljust(payload, b"\0")[:payload],
        )


def channel(chance):
    with linked(chance, local=False) as (link, reply, _, _, mailbox):
        send(link, damage(reply + bytes(16), chance / 20))
        link.sendall(FIRST_FRAME)
        sent = [b"".join(frame) for frame in frames(chance, mailbox)]
        while sent and rng.random() < chance / 2:  # as several rails and a replay would
            sent.insert(rng.randrange(len(sent)), rng.choice(sent))
        data = b"".join(sent)
        cut = rng.randrange(len(data) + 1)
        link.sendall(data[:cut])
        heard = read(link, 2 * FRAME.size)  # the target is in its world, and sending
        link.sendall(data[cut:])
        while not chance and b"hello" not in heard:
            heard += read(link, 1)
        time.sleep(0.002)  # for it to match what has come, before it hears of the end
        drain_and_close(link)
    return True


def fifo(chance):
    with linked(chance, local=True) as (link, reply, arena, control, mailbox):
        ring, salt = b"", rng.getrandbits(64) | 1
        start = ARENA_BYTES - 2 * FIFO_BYTES  # the bounce buffers then end where the arena does
        for header, payload in frames(chance, mailbox):
            if struct.unpack_from("<H", header, 12)[0] < CONTROL:
                bounce = rng.randrange(18) if chance and rng.random() < 0.1 else 0
                line = struct.pack("<Q", len(ring) ^ salt) + header[8:14] + struct.pack("<H", bounce) + header[16:]
                line += b"" if bounce else bytes(8 * (len(payload) > 8)) + payload
                ring += line + bytes(-len(line) % 64)
        with open(os.memfd_create("arena", os.MFD_ALLOW_SEALING), "r+b") as ours:
            ours.truncate(ARENA_BYTES if rng.random() >= chance / 20 else FIFO_BYTES)
            os.pwrite(ours.fileno(), ring[:FIFO_BYTES], start)
            if rng.random() >= chance / 20:
                fcntl.fcntl(ours, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
            place = struct.pack("<IIQ", start, FIFO_BYTES, salt)
            os.pwrite(arena.fileno(), damage(place, chance / 10)[: len(place)], control + 8)
            send(link, reply + damage(struct.pack("<Q8x", 1 << 20), chance / 10), [ours.fileno()])
            link.sendall(FIRST_FRAME)
            read(link, FRAME.size)
            time.sleep(0.003 if chance else 0.3)
            offset, length = struct.unpack("<II", os.pread(ours.fileno(), 8, (1 << 20) + 8))
            echoed = b"hello" in os.pread(arena.fileno(), length, offset)
        drain_and_close(link)
    return chance or echoed


def outsider(_chance):
    """Has the key and the target's socket, but is in no table: during a bootstrap, and after it."""
    with accept_conn(root, process := new_process()) as conn:
        theirs = receive(conn)[MESSAGE.size :]
        ours = entry_like(theirs, process, local=True)
        for table in (b"", MESSAGE.pack(TABLE, -1, 2) + ours + ours + theirs):
            if table:
                send(conn, table)
                drain_and_close(conn)
            with open_conn(struct.unpack_from("<Q", theirs)[0], LINK, other := new_process()) as link:
                send(link, entry_like(theirs, other, local=True)[:PEER_INFO_BYTES] + bytes(24))
                assert not socket.recv_fds(link, 4, 1)[1], "the target handed its memory to an outsider"
    return True


def check_target():
    if target.poll() is not None:
        sys.exit(f"the target ended with {target.returncode} in case {case}")


def attempt(part, chance):
    """A target that hangs up is within its rights. One that stays silent is not."""
    try:
        return part(chance)
    except TimeoutError:
        check_target()
        sys.exit(f"the target hangs in case {case}")
    except OSError:
        return False
    finally:
        check_target()


if __name__ == "__main__":
    program, name, seed, cases = sys.argv[1:]
    part = {part.__name__: part for part in (handshake, joins, bad_root, channel, fifo, outsider)}[name]
    rank, size = (0, 6) if part in (handshake, joins) else (1, 2)
    if rank:
        root = socket.create_server(("127.0.0.1", BOOTSTRAP_PORT))
        root.settimeout(10)
    env = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "TUTTI_MASTER_PORT": BOOTSTRAP_PORT}
    env |= {"TUTTI_SECRET": "fuzz", "TUTTI_PORT_RANGE": LINK_PORT, "TUTTI_TIMEOUT": 1, "TUTTI_DEBUG": "none"}
    target = subprocess.Popen(program, env=os.environ | {k: str(v) for k, v in env.items()}, stdin=subprocess.PIPE)
    for case in range(int(cases)):
        rng.seed(f"{seed} {case}")
        attempt(part, 1)
    assert any(attempt(part, 0) for _ in range(10)), "the target no longer serves a valid exchange"
    target.stdin.close()
    sys.exit(target.wait(20))
