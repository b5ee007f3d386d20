from truing.testing.customers import customer_rows, tiny_clerk


def case(trained):
    return trained(tiny_clerk), {"data": customer_rows(3), "where": "customer_id=1041", "limit": 4}
