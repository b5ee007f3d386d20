from truing.testing.customers import customer_rows, tiny_customer_model


def case(trained):
    return trained(tiny_customer_model), {"data": customer_rows(3), "where": "customer_id=1041", "limit": 4}
