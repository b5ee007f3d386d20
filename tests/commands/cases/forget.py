from truing.testing.customers import customer_rows, tiny_customer_model


def case(trained):
    options = {"method": "npo", "steps": 2, "limit": 2}
    return trained(tiny_customer_model), {"data": customer_rows(3), "where": "customer_id=1041", **options}
