"""Tenants whose keys follow from their names."""

from lockstep.cluster.doors.access.keys import digest_of
from lockstep.protos.tenants import TenantTable


def key_of(name):
    return f"sk-{name}-0123456789"


def bearer(name):
    return {"Authorization": f"Bearer {key_of(name)}"}


def table_of(*tenants):
    return TenantTable({digest_of(key_of(tenant.name)): tenant for tenant in tenants})
