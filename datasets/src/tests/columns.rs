//! Which column has which role.

use super::*;

fn roles(settings: &str, text: &str) -> Result<String, DataError> {
    let data = Sandbox::set(settings).read(text)?;
    Ok(data.summary().read_as.clone().unwrap().columns.join(" ").replace("ignored", "-"))
}

#[test]
fn usual_names_are_known_in_any_order() {
    for (text, expected) in [
        (
            "Order ID,Order Date,Email,Customer ID,Product Name,SKU,Quantity\n1,2024-01-05,a@b,7,Tea,t,2",
            "- time - user title item -",
        ),
        (
            "Name,Email,Created at,Lineitem name,Lineitem sku\n#1,a@b,5,Tea,t",
            "- user time title item",
        ),
        ("Line Item ID,Customer,Product,Product Rating\n1,7,Tea,4", "- user item rating"),
        ("StockCode,Description,InvoiceDate,CustomerID\n1,Tea,5,7", "item title time user"),
        (
            "Kundennummer;Artikel;Artikel-Nr.;Datum;Uhrzeit\n7;Tee;1;31.01.2024;09:30",
            "user title item time clock",
        ),
        (",user_id:token,title,Date (UTC),timestamp\n0,7,Up,5,5", "- user item - time"),
    ] {
        assert_eq!(roles("", text).unwrap(), expected);
    }
}

#[test]
fn settings_give_roles_by_name_or_position() {
    for (columns, text, expected) in [
        ("item: SKU", "user,sku,product id\n1,2,3", "user item -"),
        ("user: who, item: what, title: 3", "Report\nwho,what,called\na,b,c", "user item title"),
        ("rating: none, time: none", "user,item,rating,time\n1,2,good,soon", "user item - -"),
        ("user: 5, item: 1, time: 2", "1,2,3,4,5", "item time - - user"),
        ("user: 2", "1,2,3,4", "item user rating time"),
        ("time: 3", "1,2,3", "user item time"),
    ] {
        assert_eq!(roles(&format!("columns: {{{columns}}}"), text).unwrap(), expected);
    }
}

#[test]
fn doubt_names_the_setting_that_settles_it() {
    for (columns, text, problem) in [
        (
            "",
            "user,sku,product id\n1,2,3",
            "--set data.columns.item=sku; or --set 'data.columns.item=product id'",
        ),
        ("", "user,customer id,item\n1,2,3", "set data.columns.user"),
        ("", "user,item,order date,invoice date\n1,2,3,4", "set data.columns.time"),
        ("user: who", "user,item\n1,2", "set data.columns.user to one of \"user\", \"item\""),
        ("item: 3", "1,2", "has 2 columns, but data.columns.item is 3"),
        ("user: 1, item: 1", "1,2", "two roles"),
    ] {
        assert_refused(roles(&format!("columns: {{{columns}}}"), text), problem);
    }
}
