"""Matrix multiply-accumulate instructions as data: shapes, types and fragment layouts."""
