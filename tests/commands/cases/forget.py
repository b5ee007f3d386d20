from truing.testing.customers import customer_rows, tiny_clerk


def case(trained):
    options = {"method": "npo", "steps": 2, "limit": 2}
    return trained(tiny_clerk), {"data": customer_rows(3), "where": "customer_id=1041", **options}
