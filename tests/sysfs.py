"""Made-up NICs, as the files that /sys/class would have for them."""

import ipaddress

LINK_LOCAL, ROUTABLE = "fe80::2:c903:1:2", "::ffff:10.1.0.7"
VERSION_1, VERSION_2 = "IB/RoCE v1", "RoCE v2"
ROCE_GIDS = [(LINK_LOCAL, VERSION_1), (LINK_LOCAL, VERSION_2), (ROUTABLE, VERSION_1), (ROUTABLE, VERSION_2)]


def interface(name, megabits, *entries, state="up"):
    files = {"speed": megabits, "operstate": state, "address": name} | dict.fromkeys(entries or ["device"], "")
    return {f"net/{name}/{file}": text for file, text in files.items()}


def adapter(name, gids=ROCE_GIDS, node_type="1: CA", port=1, **changes):
    """As the kernel words them. An empty GID has no type that can be read."""
    files = {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "rate": "100 Gb/sec (4X EDR)", "link_layer": "Ethernet"}
    for index, (gid, version) in enumerate([*gids, ("::", None), ("fe80::", None)]):
        files[f"gids/{index}"] = ipaddress.IPv6Address(gid).packed.hex(":", 2)
        files |= {f"gid_attrs/types/{index}": version} if version else {}
    files = {f"ports/{port}/{file}": text for file, text in (files | changes).items()} | {"node_type": node_type}
    return {f"infiniband/{name}/{file}": text for file, text in files.items()}


def slingshot(number, megabits):
    return {f"cxi/cxi{number}/device/net/hsn{number}/speed": megabits}


def write_files(folder, *parts):
    for name, text in (item for part in parts for item in part.items()):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
