"""A peer that feeds damaged input to the handshake, the meeting and the links of engine/echo.c.

    fuzz.py ECHO PART SEED CASES

It knows the secret, and speaks the wire's protocol by itself. The target must neither crash nor hang, and must still
serve a sound exchange afterward, which also shows that this file has kept up with the protocol. Run it only in a
network namespace of its own: the target dials the addresses that it is told.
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

MEETING_PORT, LINK_PORT, CLOSED_PORT = 30000, 30001, 30002
MAGIC, VERSION = 0x54555454, 7
ELECTION, MEETING, LINK = range(3)
JOIN, REFER, ADOPT, PLACED, NEWS, TABLE, FAIL, OVER, LISTEN, PORT = range(10)
SEED_PUBLIC = 1
EAGER, OFFER, ACCEPT, DATA, CREDIT, NOTICE, PAIRING, FAREWELL, ACK, PROBE, ANSWER, CUT = range(12)
GREETING, NOTE, FRAME = struct.Struct("<IHHQQ16s"), struct.Struct("<iii4x"), struct.Struct("<QIHHIiQQQi4x")
GREETING_FRAME = FRAME.pack(0, 0, ACK, 0, 0, 0, 0, 0, 0, 0)
CARD_BYTES, GUEST_BYTES, ARENA_BYTES, LANE_BYTES = 256, 288, 1 << 30, 1 << 18
EDGES = [0, 1, 2, 3, 7, 8, 100, 101, 4096, 1 << 18, 1 << 20, 2 << 20, 64 << 20, (1 << 31) - 1, 1 << 31, 1 << 63, -2, -1]

seed = hashlib.blake2b(f"{MEETING_PORT}\n".encode(), digest_size=16).digest()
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


def read(wire, count):
    data = b""
    while len(data) < count:
        if not (more := wire.recv(count - len(data))):
            raise ConnectionResetError
        data += more
    return data


def send(wire, message, fds=()):
    socket.send_fds(wire, [struct.pack("<I", len(message)) + message], fds) if fds else wire.sendall(
        struct.pack("<I", len(message)) + message
    )


def receive(wire):
    return read(wire, *struct.unpack("<I", read(wire, 4)))


def hang_up(wire):
    """Returns once the target has taken in all that was sent, or has given up on it."""
    with contextlib.suppress(ConnectionError):
        wire.shutdown(socket.SHUT_WR)
        while wire.recv(1 << 20):
            pass


def proof(role, greetings):
    return hmac.digest(KEY, bytes([role]) + greetings, "sha512")[:32]


def greeting(purpose, process):
    return GREETING.pack(MAGIC, VERSION, purpose, KEY_ID, process, rng.randbytes(16))


def connect(place):
    """To a port, or to the local socket of that name. The meeting's port is closed between two worlds."""
    while True:
        wire = socket.socket(socket.AF_INET if place < 65536 else socket.AF_UNIX)
        if wire.connect_ex(("127.0.0.1", place) if place < 65536 else f"\0tutti-{place:016x}") == 0:
            return prepare(wire)
        wire.close()
        check_target()
        time.sleep(0.001)


def prepare(wire):
    wire.settimeout(10)
    if wire.family != socket.AF_UNIX:
        wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return wire


def dial(place, purpose, process):
    wire, ours = connect(place), greeting(purpose, process)
    wire.sendall(ours)
    theirs = read(wire, GREETING.size)
    assert read(wire, 32) == proof(1, ours + theirs)
    wire.sendall(proof(0, ours + theirs))
    return wire


def answer(listener, process, chance=0.0):
    wire = prepare(listener.accept()[0])
    greetings = read(wire, GREETING.size) + (ours := greeting(MEETING, process))
    sound = ours + proof(1, greetings)
    wire.sendall(sent := damage(sound, chance))
    if not sent.startswith(sound):
        wire.shutdown(socket.SHUT_WR)
        with contextlib.suppress(ConnectionError):
            assert wire.recv(1) == b"", "the target believed a false proof"
        raise ConnectionResetError
    assert read(wire, 32) == proof(0, greetings)
    return wire


def new_process():
    """Lower than the target's, which makes this side the arbiter of their link."""
    return rng.randrange(1 << 16, 1 << 40)


def guest_like(guest, process, local=False):
    """The target's own entry, as that of another process, which has one address where nothing listens."""
    entry = bytearray(guest)
    struct.pack_into("<Q", entry, 0, process)
    struct.pack_into("<HH", entry, 200, 0, CLOSED_PORT)
    if not local:
        struct.pack_into("<Q", entry, 16, process)  # its realm
    struct.pack_into("<Q", entry, CARD_BYTES, process)  # its host
    return bytes(entry)


# ---- The target is rank 0 of 6, and the root ----


def stranger(chance):
    with connect(rng.choice([MEETING_PORT, LINK_PORT, KEY_ID])) as wire:
        wire.sendall(ours := damage(greeting(rng.randrange(3), new_process()), chance / 2))
        if len(ours) == GREETING.size and chance:
            greetings, their_proof = ours + read(wire, GREETING.size), read(wire, 32)
            wire.sendall(rng.choice([their_proof, bytes(32), rng.randbytes(32), proof(0, greetings)[:31]]))
            send(wire, NOTE.pack(JOIN, 1, 6) + guest_like(bytes(GUEST_BYTES), 1))
            wire.shutdown(socket.SHUT_WR)
            assert wire.recv(1) == b"", "the target answered a stranger"
    return chance or guests(0)


def guests(chance):
    with contextlib.ExitStack() as stack:
        wires = []
        for rank in range(1, 6):
            entry = guest_like(bytes(GUEST_BYTES), process := new_process())
            kind = OVER
            while kind == OVER:  # the last case's meeting was still waiting for latecomers
                wire = stack.enter_context(dial(MEETING_PORT, MEETING, process))
                send(wire, damage(NOTE.pack(JOIN, rank, 6) + entry, chance / 5))
                kind = NOTE.unpack_from(receive(wire))[0]
            wires.append(wire)
            if kind == REFER:
                send(wire, damage(NOTE.pack(PLACED, rank, 0) + entry, chance / 5))
            if rng.random() < chance / 4:
                other = rng.choice([wire, stack.enter_context(dial(LINK_PORT, MEETING, process))])
                send(other, damage(NOTE.pack(rng.randrange(PORT + 1), rank, rng.randrange(13)) + entry, 0.5))
            if kind == FAIL:
                return False
        while not chance and (kind := NOTE.unpack_from(note := receive(wires[0]))[0]) == NEWS:
            pass
        return chance or (kind == TABLE and len(note) == NOTE.size + 7 * GUEST_BYTES)


# ---- The target is rank 1 of 2 ----


def elder(chance):
    with answer(root, process := new_process(), chance / 4) as wire:
        theirs = receive(wire)[NOTE.size :]
        ours = guest_like(theirs, process)
        for _ in range(rng.randrange(4) if chance else 0):
            note = NOTE.pack(rng.randrange(PORT + 1), rng.randrange(-1, 3), rng.randrange(-1, 13)) + ours
            send(wire, damage(note + rng.randbytes(rng.choice([0, 10, 16, 2000])), 0.5))
        if chance:
            send(wire, damage(NOTE.pack(TABLE, -1, 2) + ours, 0.2) + damage(ours + theirs))
        if rng.random() < chance / 4:
            wire.sendall(damage(bytes(8)))
        hang_up(wire)
    return chance or stream(0)


@contextlib.contextmanager
def linked(chance, local):
    """Gives a link on which the target has bid, the start of a verdict, the bid's arena and post, and the mailbox."""
    with answer(root, process := new_process()) as wire:
        theirs = receive(wire)[NOTE.size :]
        ours = guest_like(theirs, process, local)
        send(wire, NOTE.pack(TABLE, -1, 2) + ours + ours + theirs)
        hang_up(wire)  # only a process that is in a table may connect
        with dial(struct.unpack_from("<Q", theirs)[0] if local else LINK_PORT, LINK, process) as link:
            send(link, ours[:CARD_BYTES] + bytes(24))
            length, fds, _, _ = socket.recv_fds(link, 4, 1)
            with open(fds[0], "r+b") if fds else contextlib.nullcontext() as arena:
                post = struct.unpack("<Q", read(link, int.from_bytes(length, "little"))[-8:])[0]
                yield link, ours[:CARD_BYTES] + struct.pack("<QQ", 1, 256), arena, post, theirs[CARD_BYTES + 16 :][:8]


def frames(chance, mailbox):
    """Headers with their payloads: a plausible conversation, with some damage."""
    mailbox = int.from_bytes(mailbox, "little")
    if not chance:
        yield FRAME.pack(0, 5, EAGER, 0, 0, 9, mailbox, 5, 0, 0), b"hello"
    owed, number = {}, 0
    for token in range(rng.randrange(30) if chance else 0):
        kind = rng.choice(
            [EAGER] * 4 + [OFFER] * 2 + [DATA] * 4 + [ACCEPT, NOTICE, NOTICE, rng.choice([PAIRING, ACK, PROBE, CUT])]
        )
        length = rng.choice([0, 1, 8, 100, 101, 1000, 5000, 20000])
        payload = rng.choice([length, length, length // 2]) if kind in (EAGER, NOTICE, PAIRING) else 0
        tag, about = rng.choice([0, 1, 2, 3, 4, 5, -2, -3]), token
        if kind == DATA and owed:
            about, payload = owed.popitem()
        elif kind in (EAGER, OFFER):
            owed[token] = length - payload
        elif kind == ACCEPT:
            about = rng.randrange(3)
        extent = length * rng.randrange(2) if kind == DATA else length
        header = FRAME.pack(number, payload, kind, rng.randrange(2), about, tag, mailbox, extent, 0, 0)
        number += kind < ACK
        yield (
            damage(header, chance / 10).ljust(FRAME.size, b"\0")[: FRAME.size],
            damage(bytes(payload)).ljust(payload, b"\0")[:payload],
        )


def stream(chance):
    with linked(chance, local=False) as (link, verdict, _, _, mailbox):
        send(link, damage(verdict + bytes(8), chance / 20))
        link.sendall(GREETING_FRAME)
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
        hang_up(link)
    return True


def lane(chance):
    with linked(chance, local=True) as (link, verdict, arena, post, mailbox):
        ring, salt = b"", rng.getrandbits(64) | 1
        start = ARENA_BYTES - 2 * LANE_BYTES  # the crates then end where the arena does
        for header, payload in frames(chance, mailbox):
            if struct.unpack_from("<H", header, 12)[0] < NOTICE:
                crate = rng.randrange(18) if chance and rng.random() < 0.1 else 0
                line = struct.pack("<Q", len(ring) ^ salt) + header[8:14] + struct.pack("<H", crate) + header[16:]
                line += b"" if crate else bytes(8 * (len(payload) > 8)) + payload
                ring += line + bytes(-len(line) % 64)
        with open(os.memfd_create("arena", os.MFD_ALLOW_SEALING), "r+b") as ours:
            ours.truncate(ARENA_BYTES if rng.random() >= chance / 20 else LANE_BYTES)
            os.pwrite(ours.fileno(), ring[:LANE_BYTES], start)
            if rng.random() >= chance / 20:
                fcntl.fcntl(ours, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
            place = struct.pack("<IIQ", start, LANE_BYTES, salt)
            os.pwrite(arena.fileno(), damage(place, chance / 10)[: len(place)], post + 8)
            send(link, verdict + damage(struct.pack("<Q", 1 << 20), chance / 10), [ours.fileno()])
            link.sendall(GREETING_FRAME)
            read(link, FRAME.size)
            time.sleep(0.003 if chance else 0.3)
            offset, length = struct.unpack("<II", os.pread(ours.fileno(), 8, (1 << 20) + 8))
            echoed = b"hello" in os.pread(arena.fileno(), length, offset)
        hang_up(link)
    return chance or echoed


def outsider(_chance):
    """Has the key and the target's socket, but is in no table: during a meeting, and after it."""
    with answer(root, process := new_process()) as wire:
        theirs = receive(wire)[NOTE.size :]
        ours = guest_like(theirs, process, local=True)
        for table in (b"", NOTE.pack(TABLE, -1, 2) + ours + ours + theirs):
            if table:
                send(wire, table)
                hang_up(wire)
            with dial(struct.unpack_from("<Q", theirs)[0], LINK, other := new_process()) as link:
                send(link, guest_like(theirs, other, local=True)[:CARD_BYTES] + bytes(24))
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
    part = {part.__name__: part for part in (stranger, guests, elder, stream, lane, outsider)}[name]
    rank, size = (0, 6) if part in (stranger, guests) else (1, 2)
    if rank:
        root = socket.create_server(("127.0.0.1", MEETING_PORT))
        root.settimeout(10)
    env = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "TUTTI_MASTER_PORT": MEETING_PORT}
    env |= {"TUTTI_SECRET": "fuzz", "TUTTI_PORT_RANGE": LINK_PORT, "TUTTI_TIMEOUT": 1, "TUTTI_DEBUG": "none"}
    target = subprocess.Popen(program, env=os.environ | {k: str(v) for k, v in env.items()}, stdin=subprocess.PIPE)
    for case in range(int(cases)):
        rng.seed(f"{seed} {case}")
        attempt(part, 1)
    assert any(attempt(part, 0) for _ in range(10)), "the target no longer serves a sound exchange"
    target.stdin.close()
    sys.exit(target.wait(20))
