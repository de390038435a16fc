from clearline.scheduler.nodes import NodeNames


def record(number, host, address, given=None, alive=True):
    return {
        "NodeID": number,
        "NodeManagerHostname": host,
        "NodeManagerAddress": address,
        "NodeName": given or address,
        "Resources": {"CPU": 4.0},
        "Alive": alive,
    }


def names(namer, *records):
    return {node.id: node.name for node in namer.describe(records)}


def test_names_do_not_depend_on_the_order_in_which_ray_lists_nodes():
    records = [
        record("a", "pc", "10.0.0.1"),
        record("b", "pc", "10.0.0.2"),
        record("c", "pc", "10.0.0.2"),
        record("d", "pc", "10.0.0.3", given="line-4"),
    ]
    expected = {"b": "pc", "a": "10.0.0.1", "c": "10.0.0.2", "d": "line-4"}
    assert names(NodeNames("b"), *records) == names(NodeNames("b"), *records[::-1]) == expected


def test_a_rebooted_host_has_its_name_back_once_its_old_node_is_known_to_be_dead():
    namer = NodeNames("home")
    old, new = record("z", "gpu-1", "10.0.0.2"), record("a", "gpu-1", "10.0.0.2")
    assert names(namer, old) == {"z": "gpu-1"}
    assert names(namer, new, old) == {"z": "gpu-1", "a": "10.0.0.2"}
    assert names(namer, new, old | {"Alive": False}) == {"a": "gpu-1"}
