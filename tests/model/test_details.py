from pytest_hwmatrix._model.details import Details


def test_the_notices_of_one_test_add_up():
    details = Details()
    details.add_notice("leases are kept elsewhere")
    from_ranks = Details()
    from_ranks.add_notice("collectives were not compared")
    details.add(from_ranks)
    details.add(from_ranks)
    assert details.notices == ["leases are kept elsewhere", "collectives were not compared"]
